"""The confidence interval for the difference between two models on the same rows."""

import math

import numpy as np
import pytest

from nemo_ext.algorithms.statistics import paired_interval


def test_the_paired_interval_is_agresti_and_mins_and_covers_the_truth():
    gained, lost, rows = 16, 8, 86
    differences = np.array([1] * gained + [-1] * lost + [0] * (rows - gained - lost))
    b, c, n = gained + 0.5, lost + 0.5, rows + 2  # half a row is added to each cell of the table
    half = 1.959964 * math.sqrt(b + c - (b - c) ** 2 / n) / n
    assert paired_interval(differences) == pytest.approx(((b - c) / n - half, (b - c) / n + half))
    chance = np.random.default_rng(0)
    for shares in ([0.02, 0.95, 0.03], [0.1, 0.6, 0.3]):
        intervals = np.array([paired_interval(chance.choice([-1, 0, 1], 100, p=shares)) for _ in range(2000)])
        truth = shares[2] - shares[0]
        assert 0.935 < np.mean((intervals[:, 0] <= truth) & (truth <= intervals[:, 1])) < 0.99
