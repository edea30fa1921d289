"""Helpers for including a distillation teacher in the estimates of memory and time."""

from collections.abc import Callable, Hashable
from functools import lru_cache, wraps

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.teacher import teacher_layout

# Cached because the search for faster settings opens the teacher many times.
_open_model = lru_cache(maxsize=2)(Pretrained)


def teacher_of(recipe: Recipe) -> tuple[Recipe, Pretrained, Layout]:
    """Returns the distillation teacher's recipe, model and parallel layout, given the student's recipe.

    `teacher.path` must be a local folder.
    """
    model = _open_model(str(recipe.teacher.path))
    return recipe.for_the_teacher(), model, teacher_layout(recipe, model)


def cached_per_teacher[T](estimate: Callable[..., T]) -> Callable[..., T]:
    """Decorator that caches a memory or time estimate for the distillation teacher, across recipes with that teacher.

    The search for faster settings tries many recipes, but hardly varies the teacher. So `estimate` may read only
    `recipe.for_the_teacher()`, which holds the settings that the teacher's ranks run with, `recipe.longest_pack`, and
    its other arguments. Those three are the cache's key.
    """
    cache: dict[tuple[Hashable, ...], T] = {}

    @wraps(estimate)
    def cached(recipe: Recipe, *others: Hashable) -> T:
        key = recipe.for_the_teacher().model_dump_json(), recipe.longest_pack, *others
        if key not in cache:
            cache[key] = estimate(recipe, *others)
        return cache[key]

    return cached
