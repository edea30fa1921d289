"""The keys of a reward."""

from typing import Any, Literal

from pydantic import Field
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section


class Reward(Section):
    """One term of an answer's total reward. A bare string names the function."""

    function: str
    """A built-in reward, or your own as `package.module:name` or `file.py:name`."""
    weight: float = 1.0
    """Its share of the total reward."""
    options: dict[str, Any] = {}
    """Keyword arguments for the function."""
    sources: list[str] | None = Field(default=None, min_length=1)
    """Score only the rows whose `data_source`, or else whose source's `name`, is among these."""
    completions: Literal["text", "messages"] | None = None
    """For a function written for TRL. By default `messages`, if the row has messages or images."""

    @check_section(mode="before")
    @classmethod
    def _from_bare_name(cls, value: Any) -> Any:
        return {"function": value} if isinstance(value, str) else value
