"""The keys that only the estimates read."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from nemo_ext.config.section import Section


class Assumptions(Section):
    """What the estimate of a step's time takes the data to be like. None of it changes the run."""

    prompt_tokens: PositiveInt | None = None
    """With its picture. By default 80% of `data.max_tokens`, or for SFT 25%."""
    image_tokens: NonNegativeInt | None = None
    """By default what `data.max_pixels` allows, up to 90% of the prompt."""
    answer_tokens: PositiveInt | None = None
    """On average. By default 40% of the longest that is allowed."""
    answer_spread: Annotated[float, Field(ge=0, le=3)] = 0.6
    """The standard deviation of the logarithm of an answer's length."""
