"""What a reward function returns, in one form."""

import math
import numbers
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


def details_of(score: object) -> dict[str, float]:
    """A plain number has none."""
    return score.details if isinstance(score, Score) else {}


def as_score(result: Any) -> float:
    """From a number, or from a dict with verl's `score` or EasyR1's `overall`."""
    details = details_of(result)
    if isinstance(result, dict):
        main = next((key for key in ("score", "overall") if key in result), None)
        if main is None:
            raise ValueError(f"it returned a dict without score or overall, but with {', '.join(map(str, result)):.80}")
        details = {str(key): float(value) for key, value in result.items() if key != main and _is_a_number(value)}
        result = result[main]
    if not math.isfinite(value := float(result)):
        raise ValueError(f"the score is {value}")
    return Score(value, details) if details else value  # which is quicker to send


def _is_a_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
