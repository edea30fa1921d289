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


def paired_interval(differences: np.ndarray, span: float = 1.0) -> tuple[float, float]:
    """At 95%, for the mean of the rows' differences between two models, whose scores lie within `span` of each other.

    It is Agresti and Min's: two made-up rows, half of them ties and the rest split between the extremes, keep it from
    collapsing where the models hardly ever differ.
    """
    values = np.append(differences, [-span, 0, span])
    weights = np.append(np.ones(len(differences)), [0.5, 1, 0.5])
    mean = np.average(values, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights) / weights.sum()
    half = NormalDist().inv_cdf(0.975) * math.sqrt(variance)
    return max(float(mean - half), -span), min(float(mean + half), span)
