"""A rollout buffer that samples a whole batch at a time with one version of the weights, so runs repeat exactly."""

import asyncio
import time

from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.buffer import Buffer, StepGroups
from nemo_ext.system.coroutines import all_of, cancel


class BatchBuffer(Buffer):
    """The rollout buffer for `rollout.max_staleness: 0`, which samples each step's batch as a whole.

    With `rollout.overlap`, it samples the next batch in the background while the current one is trained on.
    """

    _ahead: asyncio.Task[StepGroups] | None = None  # samples the next step's batch, with `rollout.overlap`

    async def __aexit__(self, *_: object) -> None:
        await cancel([self._ahead] if self._ahead else [])

    async def _gather(self, step: int) -> StepGroups:
        ahead, self._ahead = self._ahead, None
        return await (ahead or self._sample(step))

    def _run_ahead(self, step: int) -> None:
        if self._rollout.overlap:
            self._ahead = asyncio.create_task(self._sample_ahead(step + 1))

    async def _sample_ahead(self, step: int) -> StepGroups:
        """Samples a later step's batch in the background. The engines get no new weights until it has finished."""
        start = time.perf_counter()
        async with self._router.holding_weights():
            gathered = await self._sample(step)
        gathered.metrics["timing/train/overlapped_generation"] = time.perf_counter() - start
        return gathered

    async def _sample(self, step: int) -> StepGroups:
        """Draws a step's prompts, and samples and scores their answers.

        Dynamic sampling adds whole batches, up to its limit, until enough groups have rewards that vary.
        """
        wanted, gathered = self._algorithm.prompts_per_step, StepGroups([], [], {})
        for attempt in range(1 + self._algorithm.dynamic_sampling):
            examples = await self._draw(step, wanted)
            await self._prompts.prepare(examples, str(step))
            seed_label = str(step) if self._algorithm.tracks_prompt_values else f"{step}.{attempt}"
            seeds = [Seed.of(self._run.seed, seed_label, index) for index in range(len(examples))]
            gathered.seeds.extend(seeds)
            gathered.scored.extend(await all_of(map(self._answer, examples, seeds)))
            if sum(map(self._is_useful, gathered.scored)) >= wanted:
                break
        return gathered
