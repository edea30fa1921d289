"""Keeps a `Learner`'s refit from coming before a checkpoint that is due."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager

from nemo_ext.trainer.trainer import Trainer
from nemo_ext.weights.weight_sync import WeightSync


class SavingFirst:
    """A `WeightSync` for a `Learner`'s steps that leaves out the refit when a checkpoint is due.

    The `Learner` sends the weights itself once the checkpoint is on disk. A failed refit leaves the trainer's ranks
    unable to finish a save, and unlike `nemo-ext train`, a `Learner` cannot make its batches again.
    """

    def __init__(self, weights: WeightSync, is_checkpoint_due: Callable[[], bool]) -> None:
        self._weights, self._is_checkpoint_due = weights, is_checkpoint_due

    def training(self) -> AbstractAsyncContextManager[Trainer]:
        """Returns an async context manager that gives the trainer its GPUs, and yields the trainer."""
        return self._weights.training()

    async def publish(self) -> None:
        """Sends the trainer's weights to the inference replicas, unless a checkpoint is due."""
        if not self._is_checkpoint_due():
            await self._weights.publish()
