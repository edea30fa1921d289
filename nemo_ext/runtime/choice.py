"""Opens the runtime that `cluster.runtime` selects."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from nemo_ext.config.schema import Recipe
from nemo_ext.runtime.actors import Runtime
from nemo_ext.runtime.local import local_runtime


@contextmanager
def open_runtime(recipe: Recipe, logs: Path) -> Iterator[Runtime]:
    """The recipe's runtime, for the length of the block. Ray is imported only if something needs it."""
    with ExitStack() as stack:
        if recipe.cluster.runs_on_ray:
            from nemo_ext.runtime.on_ray import ray_runtime

            yield stack.enter_context(ray_runtime(recipe, logs))
            return
        if _users_code_needs_ray(recipe):
            from nemo_ext.runtime.ray_session import ray_session

            stack.enter_context(ray_session(recipe.cluster, logs))
        yield stack.enter_context(local_runtime())


def _users_code_needs_ray(recipe: Recipe) -> bool:
    """Whether tools or an environment may call Ray. They have been imported by now, and Ray with them if they do."""
    ray = sys.modules.get("ray")
    return recipe.tools.is_on and ray is not None and not ray.is_initialized()
