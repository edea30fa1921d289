"""What a reward function returns, in one form."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, Self

import numpy as np

ACCURACY_KEYS = ("acc", "accuracy")
GAVE_UP_KEY = "gave_up"


class Score(float):
    """A number, with the other figures that its function reported."""

    details: dict[str, float]

    def __new__(cls, value: float, details: dict[str, float] | None = None) -> Self:
        score = super().__new__(cls, value)
        score.details = details or {}
        return score


def gave_up(value: float = 0.0) -> Score:
    """For an answer that was too costly to check. It is scored as wrong, and counted."""
    return Score(value, {GAVE_UP_KEY: 1.0})


def as_score(result: Any) -> Score:
    """From a number, or from a dict with verl's `score` or EasyR1's `overall`."""
    details = result.details if isinstance(result, Score) else {}
    if isinstance(result, Mapping):
        main = next((key for key in ("score", "overall") if key in result), None)
        if main is None:
            raise ValueError(f"it returned a dict without score or overall, but with {', '.join(map(str, result)):.80}")
        details = {str(key): float(value) for key, value in result.items() if key != main and _is_a_number(value)}
        result = result[main]
    if not math.isfinite(value := float(result)):
        raise ValueError(f"the score is {value}")
    return Score(value, details)


def _is_a_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
