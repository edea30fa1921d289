"""Saves checkpoints from the event loop, first obtaining the trainer's GPUs and the state of the source of batches."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from nemo_ext.core.errors import UserError
from nemo_ext.rollout.source import Metrics, Source
from nemo_ext.run.checkpoints.manager import CheckpointManager
from nemo_ext.system.coroutines import in_thread
from nemo_ext.weights.weight_sync import Timer, WeightSync


@dataclass(frozen=True)
class Saver:
    """Saves checkpoints from the event loop, by running a `CheckpointManager`'s blocking methods in threads."""

    checkpoints: CheckpointManager
    weights: WeightSync
    source: Source
    timed: Timer

    @asynccontextmanager
    async def saving_if_due(self, step: int, metrics: Metrics, is_last: bool) -> AsyncIterator[None]:
        """Saves a checkpoint of this step, if one is due, around an `async with` block.

        The block sends the step's weights to the engines and validates them. The tensors are copied before the block,
        while the trainer still holds its GPUs. The rest is added after it, when `metrics` has the validation score that
        decides which checkpoint is the best. Raises RunError if the run has diverged, and Suspended, once the
        checkpoint is on disk, if the run has been told to stop.
        """
        if self.checkpoints.is_due(step, is_last):
            await self._copy_tensors(step)
        yield
        await in_thread(self.checkpoints.check_after_step, step, is_last)
        if self.checkpoints.is_due(step, is_last):  # a request to stop may have come during the block
            await self.save(step, metrics, is_last)

    async def begin_if_best(self, step: int, metrics: Metrics) -> None:
        """Begins a checkpoint of a step that has just validated best. Call it in the block of `saving_if_due`.

        Engines that share the trainer's GPUs have to give them up again for that, so it costs a second refit.
        """
        if self.checkpoints.is_due_as_best(step, metrics):
            with self.checkpoints.best_saves.timed():
                await self._copy_tensors(step, is_extra=True)
                await self.weights.publish()

    async def save_and_wait(self, step: int, metrics: Metrics) -> None:
        """Returns once a checkpoint of this finished step is on disk, saving one unless that has been done."""
        await in_thread(self.checkpoints.wait)
        if step > self.checkpoints.saved_step:
            await self.save(step, metrics)
            await in_thread(self.checkpoints.wait)

    async def save(self, step: int, metrics: Metrics, is_last: bool = False) -> None:
        """Saves a checkpoint of this step, whether or not one is due. It may still be being written on return."""
        await self._copy_tensors(step)
        await in_thread(self.checkpoints.complete, step, metrics, await self.source.state_dict(), is_last)

    async def save_before_failing(self, step: int, mistake: UserError) -> None:
        """Saves a checkpoint of the finished steps, when a user's mistake is about to end the run."""
        async with self.weights.training() as trainer:
            state = await self.source.state_dict()
            await in_thread(self.checkpoints.save_before_failing, trainer, step, state, mistake)

    async def _copy_tensors(self, step: int, is_extra: bool = False) -> None:
        """Gives the trainer its GPUs and begins this step's checkpoint, unless that has begun already."""
        if not self.checkpoints.has_begun(step):
            async with self.weights.training() as trainer:
                with self.timed("checkpointing"):
                    await in_thread(self.checkpoints.begin, trainer, step, is_extra)
