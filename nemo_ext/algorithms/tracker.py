"""SPO's estimate of each prompt's value: a Beta distribution that forgets as fast as the policy drifts."""

import numpy as np

_HALF_LIFE = 0.06  # the drift that halves the memory
_MEMORY = (0.875, 0.96)
_EXPLORATION = 0.05


class ValueTracker:
    """Discounted counts of each prompt's successes and failures, for rewards between 0 and 1."""

    def __init__(self, prompts: int) -> None:
        self.counts = np.full((prompts, 2), 0.5)  # successes and failures

    def value(self, prompts: np.ndarray | slice) -> np.ndarray:
        """The reward expected of each of these prompts."""
        return self.counts[prompts, 0] / self.counts[prompts].sum(1)

    def start(self, prompt: int, rewards: np.ndarray) -> None:
        """From a prompt's first samples, weighted as the longest memory that the lower bound allows."""
        successes, samples = rewards.sum(), len(rewards)
        self.counts[prompt] = np.array([successes + 0.5, samples - successes + 0.5]) / (samples + 1) / (1 - _MEMORY[0])

    def update(self, prompts: np.ndarray, rewards: np.ndarray, drifts: np.ndarray) -> None:
        """Adds one reward for each prompt, after fading its counts by how far the policy has drifted."""
        memory = np.clip(2 ** (-drifts / _HALF_LIFE), *_MEMORY)
        self.counts[prompts] = memory[:, None] * self.counts[prompts] + np.stack([rewards, 1 - rewards], axis=1)

    def priority_order(self, random: np.random.Generator) -> np.ndarray:
        """Every prompt, as drawn without replacement, favouring those whose outcome is least certain."""
        values = self.value(slice(None))
        return (random.exponential(size=len(values)) / (np.sqrt(values * (1 - values)) + _EXPLORATION)).argsort()
