"""How sure a score is."""

import math
from statistics import NormalDist, fmean

import numpy as np


def wilson_interval(mean: float, rows: int) -> tuple[float, float]:
    """At 95%. A row counts once however often it was answered, since its answers are not independent."""
    spread = NormalDist().inv_cdf(0.975) ** 2 / rows
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return max((mean + spread / 2 - half) / (1 + spread), 0), min((mean + spread / 2 + half) / (1 + spread), 1)


def pass_at(k: int, is_right: np.ndarray) -> float:
    """The chance that some of k answers is right, without bias, from [rows, answers]."""
    answers = is_right.shape[1]
    return fmean(1 - math.comb(answers - right, k) / math.comb(answers, k) for right in is_right.sum(1).tolist())
