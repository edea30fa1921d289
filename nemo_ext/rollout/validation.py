"""Scores the policy on held-out rows."""

import logging
from collections.abc import Callable, Sequence

import numpy as np

from nemo_ext.core.errors import UserError
from nemo_ext.data.encoder import Example
from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.episode_metrics import EpisodeMetrics
from nemo_ext.rollout.episode_runner import EpisodeRunner, ScoredGroup
from nemo_ext.rollout.source import Metrics, by_source
from nemo_ext.system.coroutines import all_of, in_thread

log = logging.getLogger(__name__)


def with_a_verdict(answered: Sequence[ScoredGroup]) -> list[ScoredGroup]:
    """Without the rows on which a judge has failed."""
    if not (judged := [each for each in answered if not each.scores.has_judge_failure]):
        raise UserError(f"the judge failed on every held-out row; for one, {answered[0].scores.failures[0]}")
    return judged


class Validator:
    """Its episodes run beside any that are for training, and ahead of those that wait."""

    def __init__(self, runner: EpisodeRunner, episode_metrics: EpisodeMetrics, samples: int, seed: int) -> None:
        self._runner, self._episode_metrics, self._samples, self._seed = runner, episode_metrics, samples, seed
        self._scores_are_accuracies = True
        self.listeners: list[Callable[[Sequence[ScoredGroup]], None]] = []  # they get each validation's answers

    async def examine(self, examples: Sequence[Example]) -> list[ScoredGroup]:
        """All on one version of the weights, since a checkpoint is judged by the result."""
        self._runner.rewards.hangs.forget()
        async with self._runner.router.holding_weights():
            return await all_of(
                self._runner.answer(example, self._samples, Seed.of(self._seed, "validation", index), is_urgent=True)
                for index, example in enumerate(examples)
            )

    async def validate(self, examples: Sequence[Example]) -> Metrics:
        """The metrics of the held-out rows."""
        answered = await self.examine(examples)
        for listener in self.listeners:
            await in_thread(listener, answered)
        metrics = self._episode_metrics.describe("validation", answered)
        answered = with_a_verdict(answered)
        examples = [each.example for each in answered]
        metrics |= by_source("validation/score", examples, [np.nan_to_num(each.scores.first) for each in answered])
        if (accuracies := self.accuracies(answered)) is not None:
            metrics |= by_source("validation/accuracy", examples, list(accuracies))
        return metrics

    def accuracies(self, answered: Sequence[ScoredGroup]) -> np.ndarray | None:
        """[rows, samples]. None once the first reward has scored outside 0 to 1 without saying what is right."""
        accuracies = np.stack([each.scores.accuracy for each in answered])
        if self._scores_are_accuracies and not 0 <= accuracies.min() <= accuracies.max() <= 1:
            self._scores_are_accuracies = False
            log.info("The first reward scores outside 0 to 1 and returns no acc, so no accuracy is reported")
        return accuracies if self._scores_are_accuracies else None
