"""The teacher, for the estimates."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.teacher import teacher_layout

_opened = lru_cache(maxsize=2)(Pretrained)  # a search asks again and again


def teacher_of(recipe: Recipe) -> tuple[Recipe, Pretrained, Layout]:
    """Its own recipe, model and layout. `teacher.path` must be a folder."""
    model = _opened(str(recipe.teacher.path))
    return recipe.for_the_teacher(), model, teacher_layout(recipe, model)


def once_for_a_teacher[T](estimate: Callable[..., T]) -> Callable[..., T]:
    """For an estimate from a recipe that reads only the teacher's part of it, which a search hardly varies."""
    known: dict[tuple[Hashable, ...], T] = {}

    @wraps(estimate)
    def remembering(recipe: Recipe, *others: Hashable) -> T:
        key = recipe.for_the_teacher().model_dump_json(), recipe.longest_pack, *others
        if key not in known:
            known[key] = estimate(recipe, *others)
        return known[key]

    return remembering
