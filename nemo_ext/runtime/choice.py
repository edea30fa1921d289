"""Opens the runtime that starts a run's workers: local processes or Ray, as `cluster.runtime` selects."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nemo_ext.config.cluster import Cluster
from nemo_ext.runtime.actors import Runtime, Supervision
from nemo_ext.runtime.local import local_runtime


@contextmanager
def open_runtime(cluster: Cluster, packages: list[str], supervision: Supervision, has_tools: bool) -> Iterator[Runtime]:
    """Opens the local or the Ray runtime, as the cluster's settings select, for the length of a `with` block.

    Ray is imported only if something needs it. On a Ray cluster, every node is checked for the `packages`. `has_tools`
    says that the run has tools or an environment. If those have imported Ray, a Ray session is opened for them even
    beside the local runtime.
    """
    with ExitStack() as stack:
        if cluster.runs_on_ray:
            from nemo_ext.runtime.on_ray import ray_runtime

            yield stack.enter_context(ray_runtime(cluster, packages, supervision))
            return
        # Tools and environments may use Ray. Their modules are imported by now, so Ray is too if they need it.
        ray = sys.modules.get("ray")
        if has_tools and ray is not None and not ray.is_initialized():
            from nemo_ext.runtime.ray_session import ray_session

            stack.enter_context(ray_session(cluster, supervision.logs))
        yield stack.enter_context(local_runtime())
