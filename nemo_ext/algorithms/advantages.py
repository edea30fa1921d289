"""Computes advantages from rewards: how much better each answer was than the other answers to the same prompt."""

from collections.abc import Sequence

import numpy as np

from nemo_ext.config.algorithm import AlgorithmSettings

_DEVIATION_FLOOR = 1e-6  # prevents division by a standard deviation close to zero


def group_advantages(
    rewards: Sequence[float] | np.ndarray, settings: AlgorithmSettings, truncated: Sequence[bool] | bool = False
) -> np.ndarray:
    """Returns the advantage of each reward in one group: the reward minus a baseline, normalised as `settings` say.

    `truncated` says which answers were cut off. If the rewards are all equal, the advantages are exactly zero.
    """
    values = scaled_if_truncated(rewards, truncated, settings)
    if np.ptp(values) == 0:
        return np.zeros_like(values)  # exactly zero, so that training can skip the group
    advantages = values - values.mean()
    if settings.baseline == "leave_one_out":
        advantages *= len(values) / (len(values) - 1)
    if settings.normalize_advantages == "mean":
        # The mean is measured from the lowest reward, so that negative rewards cannot make it negative or zero.
        advantages /= max(values.mean() - values.min(), _DEVIATION_FLOOR)
    elif settings.normalize_advantages == "leave_one_out":
        for index in range(len(values)):
            # An answer whose fellows all have one reward has no deviation to be divided by.
            if np.ptp(others := np.delete(values, index)):
                advantages[index] /= others.std(ddof=1) + _DEVIATION_FLOOR
    elif settings.normalize_advantages:
        advantages /= max(values.std(ddof=1), _DEVIATION_FLOOR)
    return advantages


def scaled_if_truncated(
    rewards: Sequence[float] | np.ndarray, truncated: Sequence[bool] | bool, settings: AlgorithmSettings
) -> np.ndarray:
    """Returns the rewards, with those of cut-off answers multiplied by `algorithm.truncated_reward_scale`."""
    return np.asarray(rewards, np.float64) * np.where(truncated, settings.truncated_reward_scale, 1.0)


def standardized(values: np.ndarray, settings: AlgorithmSettings) -> np.ndarray:
    """Returns the values minus their mean, divided by their population standard deviation if `settings` normalise.

    SPO computes a batch's advantages this way, and ART (OpenPipe's Agent Reinforcement Trainer) a group's. Equal values
    give exactly zero. Any other way to normalise gives the result of `group_advantages`.
    """
    if np.ptp(values) == 0:
        return np.zeros_like(values)
    if isinstance(settings.normalize_advantages, str):
        return group_advantages(values, settings)
    return (values - values.mean()) / (values.std() + _DEVIATION_FLOOR if settings.normalize_advantages else 1)
