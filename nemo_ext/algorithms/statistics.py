"""Statistics for evaluation: confidence intervals for scores and for differences between models, and pass@k."""

import math
from statistics import NormalDist, fmean

import numpy as np


def wilson_interval(mean: float, rows: int) -> tuple[float, float]:
    """Returns the 95% Wilson confidence interval for a mean score, from 0 to 1, over `rows` dataset rows.

    A row counts once however many answers it had, since its answers are not independent.
    """
    spread = NormalDist().inv_cdf(0.975) ** 2 / rows
    half = math.sqrt(spread * mean * (1 - mean) + spread**2 / 4)
    return max((mean + spread / 2 - half) / (1 + spread), 0), min((mean + spread / 2 + half) / (1 + spread), 1)


def pass_at(k: int, is_right: np.ndarray) -> float:
    """Returns the unbiased estimate of pass@k: the chance that at least one of k answers to a row is right.

    `is_right` is a boolean array of shape [rows, answers]. The result is the mean over the rows.
    """
    answers = is_right.shape[1]
    return fmean(1 - math.comb(answers - right, k) / math.comb(answers, k) for right in is_right.sum(1).tolist())


def paired_interval(differences: np.ndarray, span: float = 1.0) -> tuple[float, float]:
    """Returns a 95% confidence interval for the mean difference between two models' scores on the same rows.

    `span` is the largest possible difference. The method is Agresti and Min's, which adds two pseudo-observations: one
    tie, and half of one at each extreme. They keep the interval from collapsing when the models hardly ever differ.
    """
    values = np.append(differences, [-span, 0, span])
    weights = np.append(np.ones(len(differences)), [0.5, 1, 0.5])
    mean = np.average(values, weights=weights)
    variance = np.average((values - mean) ** 2, weights=weights) / weights.sum()
    half = NormalDist().inv_cdf(0.975) * math.sqrt(variance)
    return max(float(mean - half), -span), min(float(mean + half), span)
