"""The source of batches for SFT, which reads conversations from the dataset."""

from collections.abc import Sequence
from typing import Any

from nemo_ext.core.token_columns import TURN_WEIGHTS
from nemo_ext.data.encoder import Example
from nemo_ext.data.stream import Stream
from nemo_ext.rollout.source import Batch, Metrics, Origin, Source, batch_metrics, by_source
from nemo_ext.system.coroutines import in_thread
from nemo_ext.weights.weight_sync import WeightSync


class Demonstrations(Source):
    """Supplies SFT batches from a dataset. Each row's conversation becomes a group of one episode."""

    def __init__(self, stream: Stream, rows_per_step: int, weights: WeightSync) -> None:
        self._stream, self._rows_per_step, self._weights = stream, rows_per_step, weights

    async def take(self, step: int) -> Batch:
        examples = await in_thread(self._stream.take, self._rows_per_step)
        self.rows_drawn = self._stream.rows_passed
        groups = [example.as_group() for example in examples]
        return Batch(groups, batch_metrics(groups, self._stream.dataset), Origin.DATASET)

    async def validate(self, examples: Sequence[Example]) -> Metrics:
        branches = [branch for example in examples for branch in example.branches]
        rows = [index for index, example in enumerate(examples) for _ in example.branches]
        async with self._weights.training() as trainer:
            logprobs = await in_thread(trainer.logprobs, branches, trainer.distribution, rows)
        losses = [-branch.columns.get(TURN_WEIGHTS, 1.0) * own for branch, own in zip(branches, logprobs, strict=True)]
        return by_source("validation/loss", [examples[row] for row in rows], losses)

    async def state_dict(self) -> dict[str, Any]:
        return self._stream.state_dict() | {"rows_drawn": self.rows_drawn}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stream.load_state_dict(state)
        self.rows_drawn = self._stream.rows_passed
