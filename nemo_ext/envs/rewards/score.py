"""Converts what a reward function returns, a number or a dict, to a float that can carry extra metrics."""

import math
import numbers
from typing import Any, Self

import numpy as np

ACCURACY_KEYS = ("acc", "accuracy")
GAVE_UP_KEY = "gave_up"


class Score(float):
    """A reward value that also carries, in `details`, the other metrics that its reward function reported."""

    details: dict[str, float]

    def __new__(cls, value: float, details: dict[str, float] | None = None) -> Self:
        score = super().__new__(cls, value)
        score.details = details or {}
        return score


def gave_up(value: float = 0.0) -> Score:
    """Returns the score for an answer that was too costly to check: that of a wrong answer, flagged for the metrics."""
    return Score(value, {GAVE_UP_KEY: 1.0})


def details_of(score: object) -> dict[str, float]:
    """Returns the extra metrics that a `Score` carries, or an empty dict for any other value."""
    return score.details if isinstance(score, Score) else {}


def as_score(result: Any) -> float:
    """Converts a reward function's result to a finite float. Raises ValueError or TypeError if it cannot.

    The result may be a number, or a dict with verl's key `score` or EasyR1's key `overall`. The dict's other numbers
    become the details of a `Score`.
    """
    details = details_of(result)
    if isinstance(result, dict):
        main = next((key for key in ("score", "overall") if key in result), None)
        if main is None:
            raise ValueError(f"it returned a dict without score or overall, but with {', '.join(map(str, result)):.80}")
        details = {str(key): float(value) for key, value in result.items() if key != main and _is_a_number(value)}
        result = result[main]
    if not math.isfinite(value := float(result)):
        raise ValueError(f"the score is {value}")
    return Score(value, details) if details else value  # a plain float is quicker to send between processes


def _is_a_number(value: Any) -> bool:
    return isinstance(value, numbers.Real | np.bool_) and math.isfinite(value)
