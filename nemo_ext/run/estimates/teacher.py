"""The teacher, for the estimates."""

from functools import lru_cache

from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.teacher import teacher_layout

_opened = lru_cache(maxsize=2)(Pretrained)  # a search asks again and again


def teacher_of(recipe: Recipe) -> tuple[Recipe, Pretrained, Layout]:
    """Its own recipe, model and layout. `teacher.path` must be a folder."""
    model = _opened(str(recipe.teacher.path))
    return recipe.for_the_teacher(), model, teacher_layout(recipe, model)
