"""The schema of one entry in the recipe's `rewards` list."""

from typing import Any, Literal

from pydantic import Field
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section


class Reward(Section):
    """One entry in the recipe's `rewards` list: a reward function, with its weight and options.

    A recipe may give an entry as a plain string, which is then the function's name.
    """

    function: str
    """The reward function: the name of a built-in one, or your own as `package.module:name` or `file.py:name`."""
    weight: float = 1.0
    """The factor by which this function's score is multiplied in the total reward."""
    options: dict[str, Any] = {}
    """Keyword arguments for the reward function."""
    sources: list[str] | None = Field(default=None, min_length=1)
    """The data sources whose rows this function scores; by default all. A row's source is its `data_source` column, or
    else the `name` of its dataset."""
    completions: Literal["text", "messages"] | None = None
    """Whether a reward function written for TRL gets its `completions` as strings or as lists of messages. The default
    is `messages` if the row has messages or images, and otherwise `text`."""

    @check_section(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value
