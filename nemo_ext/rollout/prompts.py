"""Which prompts are asked. One counts as used only once a step has taken it, so a resumed run loses none."""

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
    """Steps take prompts in the order that they were drawn."""

    def __init__(self, dataset: Dataset) -> None:
        self.dataset = dataset
        self._in_flight: list[int] = []  # rows, oldest first
        self._to_draw_again: list[int] = []  # those that were in flight at the checkpoint

    async def draw(self, step: int, count: int) -> list[Example]:
        """For about that step. Only one draw may be under way. If it raises, nothing has been drawn."""
        rows = self._to_draw_again[:count]
        examples = await in_thread(self._read, rows) if rows else []
        if len(examples) < count:
            examples += await self._draw_new(step, count - len(examples), beside=rows)
        del self._to_draw_again[: len(rows)]
        self._in_flight += [example.index for example in examples]
        return examples

    def use(self, count: int) -> None:
        """A step has taken the oldest."""
        del self._in_flight[:count]

    @property
    @abstractmethod
    def rows_used(self) -> int:
        """For `run.epochs`: how far the steps so far have come through the data, with the rows that were set aside."""

    async def prepare(self, examples: Sequence[Example], occasion: str) -> None:  # noqa: B027
        """Any sampling that must be done for these prompts before a step can take them."""

    def learn_from(self, batch: Batch, trainer: Trainer) -> None:  # noqa: B027
        """Updates what is known about the batch's prompts from their answers, and may set the groups' advantages."""

    def state_dict(self) -> dict[str, Any]:
        """For the checkpoint."""
        return {"in_flight": [*self._in_flight, *self._to_draw_again]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Before the first draw."""
        self._to_draw_again = list(state.get("in_flight", []))

    @abstractmethod
    async def _draw_new(self, step: int, count: int, beside: Sequence[int]) -> list[Example]:
        """`beside` are the other rows of the same draw."""

    def _read(self, rows: Sequence[int]) -> list[Example]:
        self.dataset.prepare(rows)
        return [example for row in rows if (example := self.dataset.example(row))]


class PromptsInOrder(Prompts):
    """Epoch after epoch, with the sources mixed by their weights."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream.dataset)
        self._stream = stream
        self._position = stream.state_dict()  # the stream's own is mid-way while its thread reads
        self._rows_passed: list[int] = []  # for each row in flight: 1, and the unusable rows that came with it

    @property
    def rows_used(self) -> int:
        return sum(self._position["positions"]) - sum(self._rows_passed)

    def use(self, count: int) -> None:
        super().use(count)
        del self._rows_passed[:count]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self._position | {"rows_passed": list(self._rows_passed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._stream.load_state_dict(state)
        self._position = self._stream.state_dict()
        self._rows_passed = list(state.get("rows_passed", [1] * len(self._to_draw_again)))

    async def _draw_new(self, step: int, count: int, beside: Sequence[int]) -> list[Example]:
        taken = await in_thread(self._stream.take_with_row_counts, count)
        self._position = self._stream.state_dict()
        self._rows_passed += [passed for _, passed in taken]
        return [example for example, _ in taken]
