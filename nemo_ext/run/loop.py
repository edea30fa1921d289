"""The one loop. SFT, GRPO, SPO and replay, synchronous or not, on any GPUs, differ only in the parts handed in."""

from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from nemo_ext.core.errors import UserError
from nemo_ext.data.encoder import Example
from nemo_ext.rollout.source import Metrics, Source
from nemo_ext.run.run import Run
from nemo_ext.system.coroutines import in_thread
from nemo_ext.weights.weight_sync import WeightSync


@dataclass(frozen=True)
class Loop:
    """Episodes run on the event loop. All that blocks, such as the trainer's calls, runs in a thread beside them."""

    run: Run
    source: Source
    weights: WeightSync
    held_out: Sequence[Example]
    validate_every: int
    is_last: Callable[[int, int], bool]  # from a step's number, and the rows drawn so far

    async def train(self) -> None:
        """To the last step, or until the run is told to stop."""
        await self.weights.publish()
        for step in self._remaining_steps():
            with self.run.monitor.step(step) as metrics:
                if step > 0:  # step 0 only measures the starting model
                    async with self._saving_on_a_mistake("generation"):
                        batch = await self.source.take(step)
                    async with self.weights.training():
                        metrics |= await in_thread(self.run.update, step, batch)
                        await self._try_the_last_weights(step)
                        await self._begin_saving_if_due(step)
                    await self.weights.publish()
                metrics |= await self._validate_if_due(step)
                metrics |= await in_thread(self.run.trainer.peak_memory)
            await self._save_if_due(step, metrics)

    def _remaining_steps(self) -> Iterator[int]:
        step = -1 if self.run.resumed_step is None else self.run.resumed_step
        while not self._is_last(step):
            step += 1
            yield step

    def _is_last(self, step: int) -> bool:
        return self.is_last(step, self.source.rows_drawn)

    async def _validate_if_due(self, step: int) -> Metrics:
        if not self.held_out or (step % self.validate_every and not self._is_last(step)):
            return {}
        async with self._saving_on_a_mistake("validation"):
            return await self.source.validate(self.held_out)

    async def _try_the_last_weights(self, step: int) -> None:
        """Tries a run's last weights, before its final checkpoint replaces the earlier ones."""
        if self._is_last(step):
            await in_thread(self.run.trainer.try_the_weights)

    async def _begin_saving_if_due(self, step: int) -> None:
        """While the trainer has its GPUs anyway."""
        if self.run.checkpoints.is_due(step, self._is_last(step)):
            with self.run.monitor.timed("checkpointing"):
                await in_thread(self.run.checkpoints.begin, step)

    async def _save_if_due(self, step: int, metrics: Metrics) -> None:
        checkpoints, is_last = self.run.checkpoints, self._is_last(step)
        await in_thread(checkpoints.review, step, is_last)
        if not checkpoints.is_due(step, is_last):
            return
        if not checkpoints.has_begun(step):  # the run is at its end, or has just been told to stop
            async with self.weights.training():
                await in_thread(checkpoints.begin, step)
        await in_thread(checkpoints.save, step, metrics, await self.source.state_dict(), is_last)

    @asynccontextmanager
    async def _saving_on_a_mistake(self, phase: str) -> AsyncIterator[None]:
        """Times a phase. If it meets a row or a reward that the user can mend, the finished steps are kept."""
        try:
            with self.run.monitor.timed(phase):
                yield
        except UserError as mistake:
            async with self.weights.training():
                state = await self.source.state_dict()
                await in_thread(self.run.checkpoints.save_before_failing, self.run.step, state, mistake)
            raise
