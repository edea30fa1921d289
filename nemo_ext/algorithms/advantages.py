"""How much better each answer was than the others to the same prompt."""

from collections.abc import Sequence

import numpy as np

from nemo_ext.config.algorithm import AlgorithmSettings

_DEVIATION_FLOOR = 1e-6


def group_advantages(rewards: Sequence[float] | np.ndarray, settings: AlgorithmSettings) -> np.ndarray:
    """One for each reward, and exactly zero where the rewards are all equal."""
    values = np.asarray(rewards, np.float64)
    if np.ptp(values) == 0:
        return np.zeros_like(values)  # exactly, so that the group can be skipped
    advantages = values - values.mean()
    if settings.baseline == "leave_one_out":
        advantages *= len(values) / (len(values) - 1)
    if settings.normalize_advantages == "mean":
        # Measured from the lowest reward, so that negative rewards cannot flip the sign or leave nothing to divide by.
        advantages /= max(values.mean() - values.min(), _DEVIATION_FLOOR)
    elif settings.normalize_advantages:
        # The whole group's deviation: that of the others alone is zero for a lone outlier.
        advantages /= max(values.std(ddof=1), _DEVIATION_FLOOR)
    return advantages


def standardized(values: np.ndarray, settings: AlgorithmSettings) -> np.ndarray:
    """Less their mean, over their population deviation: SPO's rule for a batch, and ART's for a group."""
    if np.ptp(values) == 0:
        return np.zeros_like(values)
    if settings.normalize_advantages == "mean":
        return group_advantages(values, settings)
    return (values - values.mean()) / (values.std() + _DEVIATION_FLOOR if settings.normalize_advantages else 1)
