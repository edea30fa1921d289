"""SFT: the trajectories are the data's own conversations."""

from collections.abc import Sequence
from typing import Any

from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Example
from nemo_ext.data.stream import Stream
from nemo_ext.experience.source import Experience, Metrics, batch_metrics, by_source
from nemo_ext.policy.trainer import Trainer
from nemo_ext.trajectory import TrajectoryGroup


class Demonstrations(Experience):
    def __init__(self, recipe: Recipe, stream: Stream, trainer: Trainer) -> None:
        self._rows, self._stream, self._trainer = recipe.algorithm.prompts_per_step, stream, trainer

    def collect(self, step: int, metrics: Metrics) -> list[TrajectoryGroup]:
        groups = [TrajectoryGroup(example.sample.id, [example.tokens]) for example in self._stream.take(self._rows)]
        metrics |= batch_metrics(groups, self._stream.dataset)
        return groups

    def validate(self, examples: Sequence[Example]) -> Metrics:
        logprobs = self._trainer.logprobs([example.tokens for example in examples], self._trainer.distribution)
        return by_source("validation/loss", examples, [-values for values in logprobs])

    def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream.load_state_dict(state)
