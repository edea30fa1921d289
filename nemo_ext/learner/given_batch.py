"""The `Source` of a `Learner`, whose batches come from the user's own loop."""

from typing import Any

from nemo_ext.rollout.source import Batch, Source


class GivenBatch(Source):
    """A `Source` that returns the batch put in `batches`, so that a `Learner` can run the usual training step."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []  # at most one

    async def take(self, step: int) -> Batch:
        return self.batches.pop()

    async def state_dict(self) -> None:
        """Returns None, since only the user's loop knows its place in the data."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ignores the place in the data that a checkpoint of `nemo-ext train` holds."""
