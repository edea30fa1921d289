"""DPO: the trajectories are the data's own pairs."""

from collections.abc import Sequence

import numpy as np

from nemo_ext.algorithms.preferences import Preferences
from nemo_ext.data.encoder import Example
from nemo_ext.rollout.demonstrations import Demonstrations
from nemo_ext.rollout.source import Metrics, by_source
from nemo_ext.system.coroutines import in_thread
from nemo_ext.trainer.trainer import Trainer


class Comparisons(Demonstrations):
    """Each row is a group of two."""

    async def validate(self, examples: Sequence[Example]) -> Metrics:
        async with self._weights.training() as trainer:
            gains, algorithm = await in_thread(self._gains, examples, trainer), trainer.algorithm
        assert isinstance(algorithm, Preferences)
        metrics = by_source("validation/loss", examples, list(algorithm.pair_losses(gains)[:, None]))
        return metrics | by_source("validation/preference_accuracy", examples, list((gains > 0)[:, None]))

    def _gains(self, examples: Sequence[Example], trainer: Trainer) -> np.ndarray:
        both = [trajectory for example in examples for trajectory in example.trajectories]
        pairs = np.arange(len(examples)).repeat(2).tolist()
        now, at_first = (trainer.logprobs(both, trainer.distribution, pairs, reference) for reference in (False, True))
        ratios = np.array([(one - other).sum() for one, other in zip(now, at_first, strict=True)])
        return ratios[::2] - ratios[1::2]
