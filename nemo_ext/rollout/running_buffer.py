"""Admits prompts as far ahead of training as keeps the trainer busy, within `rollout.max_staleness`.

Each prompt in flight belongs to a step: the first batch of them to the next, and so on. A prompt is admitted only once
the replicas hold weights that are new enough for its step. It can move only to an earlier step, when dynamic sampling
drops a group before it. So the bound holds however long an answer takes, and none is ever cut off.

The lead is the number of batches in flight beyond the next. It grows whenever the trainer has to wait, and shrinks
whenever two finished batches wait for the trainer, since their answers then only grow stale.
"""

import asyncio
import logging
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Self

from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.rollout import Rollout
from nemo_ext.config.run import RunSettings
from nemo_ext.data.encoder import Example
from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.buffer import Buffer, BufferParts, StepGroups
from nemo_ext.rollout.scored_group import ScoredGroup
from nemo_ext.rollout.source import Batch
from nemo_ext.system.coroutines import all_of, cancel

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Admitted:
    """A prompt in the buffer's queue, with the task that samples and scores its group of answers."""

    example: Example
    seed: Seed
    task: asyncio.Task[ScoredGroup]
    is_useless: bool = False  # whether dynamic sampling drops the group; known only once it has finished


class RunningBuffer(Buffer):
    """The rollout buffer for asynchronous RL, which keeps sampling prompts for later steps while the trainer trains.

    Its episodes run in the background between calls to `take`, and continue across weight updates.
    """

    def __init__(self, parts: BufferParts, algorithm: AlgorithmSettings, rollout: Rollout, run: RunSettings) -> None:
        super().__init__(parts, algorithm, rollout, run)
        self._queue: list[_Admitted] = []  # oldest first
        self._next_step = 1  # the step that the head of the queue belongs to
        self._groups_taken = 0  # over the whole run; each group's seed is derived from its number
        self._max_groups_per_step = algorithm.prompts_per_step * (1 + algorithm.dynamic_sampling)
        self._may_admit, self._has_admitted = asyncio.Event(), asyncio.Event()
        self._has_warned = self._has_gathered = False
        self._lead = rollout.max_staleness if rollout.lead == "full" else 1

    async def __aenter__(self) -> Self:
        self._router.on_resume.append(self._may_admit.set)
        self._admitting = asyncio.create_task(self._admit())
        self._admitting.add_done_callback(lambda _: self._has_admitted.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([self._admitting, *(admitted.task for admitted in self._queue)])

    async def state_dict(self) -> dict[str, Any]:
        return {"groups_taken": self._groups_taken} | await super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._groups_taken = state.get("groups_taken", 0)

    def start_with(self, batch: Batch) -> None:
        super().start_with(batch)
        self._next_step += 1  # that step needs no prompts

    async def _admit(self) -> None:
        """Runs in the background, and starts sampling new prompts whenever the replicas' weights are new enough.

        A bad dataset row ends this task with an error. The earlier steps still train, and the first step that lacks a
        prompt raises the error.
        """
        await self._may_admit.wait()  # wait for the first weights, whose version says which step the run is at
        self._next_step += self._router.weight_version
        while True:
            step, missing = self._first_incomplete_step()
            if step <= self._run.steps and self._router.weight_version >= step - 1 - self._lead:
                for example in await self._draw(step, missing):
                    self._start(example)
                self._has_admitted.set()
            else:
                self._may_admit.clear()
                await self._may_admit.wait()

    def _first_incomplete_step(self) -> tuple[int, int]:
        """Returns the first training step for which too few prompts are being sampled, and how many more to start.

        Unfinished groups are assumed to survive dynamic sampling.
        """
        step, groups, useful = self._next_step, 0, 0
        for admitted in self._queue:
            groups += 1
            useful += not admitted.is_useless
            if self._is_complete(groups, useful):
                step, groups, useful = step + 1, 0, 0
        return step, min(self._algorithm.prompts_per_step - useful, self._max_groups_per_step - groups)

    def _is_complete(self, groups: int, useful: int) -> bool:
        """Returns whether a step has all its groups: enough that dynamic sampling keeps, or as many as it may try."""
        return useful == self._algorithm.prompts_per_step or groups == self._max_groups_per_step

    def _start(self, example: Example) -> None:
        """Adds a prompt to the queue of those awaiting training, and starts a task to sample and score its answers."""
        number = self._groups_taken + len(self._queue)
        seed = Seed.of(self._run.seed, "running", number)

        async def answer() -> ScoredGroup:
            work = [self._answer(example, seed), self._prompts.prepare([example], f"running.{number}")]
            scored, _ = await all_of(work)
            assert scored is not None
            self._record_usefulness(admitted, scored)
            return scored

        admitted = _Admitted(example, seed, asyncio.create_task(answer()))
        self._queue.append(admitted)

    def _record_usefulness(self, admitted: _Admitted, scored: ScoredGroup) -> None:
        """Records whether dynamic sampling drops a finished group.

        If so, wakes `_admit`, the background task that starts new prompts, to draw a replacement.
        """
        admitted.is_useless = not self._is_useful(scored)
        if admitted.is_useless:
            self._may_admit.set()

    async def _gather(self, step: int) -> StepGroups:
        if self._rollout.lead == "auto":
            self._adjust_lead()
        gathered, useful = StepGroups([], [], {"train/lead": self._lead}), 0
        while not self._is_complete(len(gathered.scored), useful):
            admitted = await self._admitted_at(len(gathered.scored))
            scored = await admitted.task
            if scored.oldest_version < self._oldest_version_for(step):
                scored = await self._resample(admitted)
            gathered.scored.append(scored)
            gathered.seeds.append(admitted.seed)
            useful += not admitted.is_useless
        return gathered

    def _adjust_lead(self) -> None:
        """Adjusts how many batches are sampled ahead of training. It is called when the trainer asks for a batch.

        That number grows by one if no batch is ready, and shrinks by one if several are.
        """
        ready = groups = useful = 0
        for admitted in takewhile(lambda each: each.task.done(), self._queue):
            groups += 1
            useful += not admitted.is_useless
            if self._is_complete(groups, useful):
                ready, groups, useful = ready + 1, 0, 0
        if ready > 1:
            self._lead = max(self._lead - 1, 1)
        elif not ready and self._has_gathered:  # the trainer waits for the first batch whatever the lead
            self._lead = min(self._lead + 1, self._rollout.max_staleness)
            self._may_admit.set()
        self._has_gathered = True

    async def _admitted_at(self, index: int) -> _Admitted:
        """Waits until the queue of prompts awaiting training has one at this index, and returns it.

        If `_admit`, the background task that fills the queue, fails, this raises its error.
        """
        while len(self._queue) <= index:
            if self._admitting.done():
                self._admitting.result()
            self._has_admitted.clear()
            await self._has_admitted.wait()
        return self._queue[index]

    async def _resample(self, admitted: _Admitted) -> ScoredGroup:
        """Samples and scores a prompt's group again, because its answers are too stale for the step that takes it.

        This happens only after a resume, when a changed recipe or reward has moved a restored group to a later step.
        """
        if not self._has_warned:
            log.warning("Some of the checkpoint's answers are too old for rollout.max_staleness, and are sampled anew")
            self._has_warned = True
        scored = await self._answer(admitted.example, admitted.seed, is_urgent=True)
        self._record_usefulness(admitted, scored)
        return scored

    def _release(self, gathered: StepGroups) -> None:
        del self._queue[: len(gathered.scored)]
        self._groups_taken += len(gathered.scored)
        self._next_step += 1
