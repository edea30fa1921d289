"""Chooses the prompts for RL, and tracks those in flight: drawn for sampling, but not yet taken by a training step.

A prompt counts as used only once a step has taken it, so a resumed run loses none.
"""

import bisect
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import Example
from nemo_ext.data.stream import Stream
from nemo_ext.rollout.source import Batch
from nemo_ext.system.coroutines import in_thread
from nemo_ext.trainer.trainer import Trainer


class Prompts(ABC):
    """The base of the classes that draw prompts from a dataset for RL, and track which are not yet trained on.

    After a resume, the prompts that were in flight at the checkpoint are drawn first, in their order.
    """

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._in_flight: list[int] = []  # the rows drawn but not yet taken by a step, oldest first
        self._to_draw_again: list[int] = []  # the rows that were in flight at the checkpoint

    async def draw(self, step: int, count: int) -> list[Example]:
        """Returns the next `count` prompts, and records them as in flight: drawn for sampling, but not yet trained on.

        `step` is the step that is expected to train on them. Only one draw may run at a time. If it raises, no prompt
        counts as drawn.
        """
        rows = self._to_draw_again[:count]
        examples = await in_thread(self._read, rows) if rows else []
        if len(examples) < count:
            examples += await self._draw_new(step, count - len(examples), restored_rows=rows)
        del self._to_draw_again[: len(rows)]
        self._in_flight += [example.index for example in examples]
        return examples

    def use(self, places: Sequence[int]) -> None:
        """Marks prompts as used, because a step has taken them. `places` are their indices among those in flight."""
        self._in_flight = _without(self._in_flight, places)

    @abstractmethod
    def reorderable(self, max_rows: float, most_in_flight: int) -> int:
        """Returns how many of the oldest prompts in flight the steps may take in any order.

        The run ends once `rows_used` reaches `max_rows`. A prompt beyond that must not pass one before it, which would
        then never be trained on. `most_in_flight` is the most prompts that are ever in flight at once.
        """

    @property
    @abstractmethod
    def rows_used(self) -> int:
        """The number of dataset rows that the steps so far have consumed, including unusable ones, for `run.epochs`."""

    async def prepare(self, examples: Sequence[Example], seed_label: str) -> None:  # noqa: B027
        """Does any extra sampling that these prompts need before a step can train on them. By default there is none.

        `seed_label` is a label from which the seeds of that sampling are derived.
        """

    def learn_from(self, batch: Batch, trainer: Trainer) -> None:  # noqa: B027
        """Updates what is known about the batch's prompts from their answers, and may set the groups' advantages."""

    def state_dict(self) -> dict[str, Any]:
        """Returns the state to save in a checkpoint, which includes the rows of the prompts drawn but not yet trained
        on.
        """
        return {"in_flight": [*self._in_flight, *self._to_draw_again]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state of prompt drawing from a checkpoint. Call it before the first `draw`."""
        self._to_draw_again = list(state.get("in_flight", []))

    @abstractmethod
    async def _draw_new(self, step: int, count: int, restored_rows: Sequence[int]) -> list[Example]:
        """Chooses and reads `count` new prompts from the dataset.

        `restored_rows` holds the other rows of the same draw, which a checkpoint had as drawn but not yet trained on.
        """

    def _read(self, rows: Sequence[int]) -> list[Example]:
        """Reads and tokenises the given dataset rows, leaving out any that are unusable."""
        self.dataset.prepare(rows)
        return [example for row in rows if (example := self.dataset.example(row))]


class PromptsInOrder(Prompts):
    """Draws prompts in the data stream's order: epoch after epoch, with the data sources mixed by their weights."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.dataset)
        self._stream = stream
        # The stream's state after the last finished draw. Its live state is inconsistent while a thread reads from it.
        self._position = stream.state_dict()
        self._rows_passed: list[int] = []  # for each row in flight: 1 plus the unusable rows skipped to reach it

    @property
    def rows_used(self) -> int:
        return sum(self._position["positions"]) - sum(self._rows_passed)

    def use(self, places: Sequence[int]) -> None:
        super().use(places)
        self._rows_passed = _without(self._rows_passed, places)

    def reorderable(self, max_rows: float, most_in_flight: int) -> int:
        return bisect.bisect_left(list(itertools.accumulate(self._rows_passed, initial=self.rows_used)), max_rows)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._position | {"rows_passed": list(self._rows_passed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream.load_state_dict(state)
        self._position = self._stream.state_dict()
        self._rows_passed = list(state.get("rows_passed", [1] * len(self._to_draw_again)))

    async def _draw_new(self, step: int, count: int, restored_rows: Sequence[int]) -> list[Example]:
        taken = await in_thread(self._stream.take_with_row_counts, count)
        self._position = self._stream.state_dict()
        self._rows_passed += [passed for _, passed in taken]
        return [example for example, _ in taken]


def _without(values: list[int], places: Sequence[int]) -> list[int]:
    removed = set(places)
    return [value for place, value in enumerate(values) if place not in removed]
