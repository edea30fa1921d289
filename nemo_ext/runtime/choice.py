"""Opens the runtime that `cluster.runtime` selects."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from nemo_ext.config.cluster import Cluster
from nemo_ext.runtime.actors import Runtime, Supervision
from nemo_ext.runtime.local import local_runtime


@contextmanager
def open_runtime(cluster: Cluster, packages: list[str], supervision: Supervision, has_tools: bool) -> Iterator[Runtime]:
    """The cluster's runtime, for the length of the block. Ray is imported only if something needs it.

    Every node must have the `packages`. `has_tools` says that the run has tools or an environment.
    """
    with ExitStack() as stack:
        if cluster.runs_on_ray:
            from nemo_ext.runtime.on_ray import ray_runtime

            yield stack.enter_context(ray_runtime(cluster, packages, supervision))
            return
        # Tools and environments may use the run's Ray. They have been imported by now, and Ray with them if they do.
        ray = sys.modules.get("ray")
        if has_tools and ray is not None and not ray.is_initialized():
            from nemo_ext.runtime.ray_session import ray_session

            stack.enter_context(ray_session(cluster, supervision.logs))
        yield stack.enter_context(local_runtime())
