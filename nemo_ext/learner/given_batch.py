"""The source of training batches for a `Learner`, whose batches come from the user's own Python loop."""

from typing import Any

from nemo_ext.rollout.source import Batch, Source


class GivenBatch(Source):
    """A source of batches that returns the one put in `batches`, so that a user's loop can run a training step."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []  # at most one

    async def take(self, step: int) -> Batch:
        return self.batches.pop()

    async def state_dict(self) -> None:
        """Returns None as the data state for a checkpoint, since only the user's loop knows its place in the data."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Ignores the place in the data that a checkpoint of `nemo-ext train` holds."""
