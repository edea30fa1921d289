"""The recipe's `plan` section, which only the estimates of `nemo-ext plan` read."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from nemo_ext.config.section import Section


class PlanSettings(Section):
    """The recipe's `plan` section: the prompt and answer lengths that the estimate of a step's time assumes.

    These keys do not change how the run trains.
    """

    prompt_tokens: PositiveInt | None = None
    """The assumed length of a prompt in tokens, including its image. The default is 80% of `data.max_tokens`, or 25%
    for SFT and DPO."""
    image_tokens: NonNegativeInt | None = None
    """How many of a prompt's tokens are assumed to be image tokens. The default is as many as `data.max_pixels` allows,
    up to 90% of the prompt."""
    answer_tokens: PositiveInt | None = None
    """The assumed mean length of an answer in tokens. The default is 40% of the longest answer allowed."""
    answer_spread: Annotated[float, Field(ge=0, le=3)] = 0.6
    """The assumed spread of answer lengths, as the standard deviation of their logarithm."""
