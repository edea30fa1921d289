"""The base class of every section of a recipe."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Fraction = Annotated[float, Field(ge=0, le=1)]


class Section(BaseModel):
    """The base class of a recipe's sections: an immutable pydantic model that refuses unknown keys, NaN and infinity.

    Each field is a recipe key, and the field's docstring becomes that key's entry in docs/recipe-keys.md.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
