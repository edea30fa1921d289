"""Admits prompts as far ahead of training as keeps the trainer busy, within `rollout.max_staleness`.

The lead is the number of batches in flight beyond the next. A prompt is admitted only once the replicas hold weights
that are new enough for the step that would take it in order. A step takes the oldest finished groups, and waits for an
unfinished one only when the bound leaves no later step for it; `order.py` has that rule. So the bound holds however
long an answer takes, and none is ever cut off or dropped.

The lead grows whenever no batch is finished when the trainer asks, and shrinks whenever two are, since their answers
then only grow stale.
"""

import asyncio
import itertools
import logging
import math
import sys
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Self

from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.rollout import Rollout
from nemo_ext.config.run import RunSettings
from nemo_ext.data.encoder import Example
from nemo_ext.inference.interface import Seed
from nemo_ext.rollout.buffer import Buffer, BufferParts, StepGroups
from nemo_ext.rollout.order import Order, QueuedGroup
from nemo_ext.rollout.scored_group import ScoredGroup
from nemo_ext.rollout.source import Batch, Metrics
from nemo_ext.system.coroutines import all_of, cancel

log = logging.getLogger(__name__)

_UNKNOWN_VERSION = -sys.maxsize  # makes a group overdue, so that no other may pass it


@dataclass(eq=False, kw_only=True)
class _Admitted(QueuedGroup):
    """A prompt in the buffer's queue, with the task that samples and scores its group of answers."""

    example: Example
    number: int  # counts the prompts of the whole run, in the order of drawing
    version: int  # of the replicas' weights when the prompt was admitted; no token of the group is older
    seed: Seed
    task: asyncio.Task[ScoredGroup] = field(init=False)


class RunningBuffer(Buffer):
    """The rollout buffer for asynchronous RL, which keeps sampling prompts for later steps while the trainer trains.

    Its episodes run in the background between calls to `take`, and continue across weight updates.
    """

    def __init__(self, parts: BufferParts, algorithm: AlgorithmSettings, rollout: Rollout, run: RunSettings) -> None:
        super().__init__(parts, algorithm, rollout, run)
        self._order = Order(algorithm.prompts_per_step, algorithm.prompts_per_step * (1 + algorithm.dynamic_sampling))
        self._queue: list[_Admitted] = []  # oldest first
        self._chosen: list[_Admitted] = []  # taken from the queue, but in flight until their batch has been built
        self._next_step = 1  # the step that chooses from the queue next
        self._next_number = 0
        self._to_restore: list[tuple[int, int]] = []  # number and version of the checkpoint's prompts not yet admitted
        self._being_drawn = 0  # the number of prompts that are about to join the queue
        self._taken_lengths: dict[int, float] = {}  # see `_length_in_order`
        self._may_admit, self._has_changed = asyncio.Event(), asyncio.Event()
        self._has_warned = self._has_gathered = False
        self._lead: float = (
            1 if rollout.lead == "auto" else rollout.max_staleness if rollout.lead == "full" else rollout.lead
        )

    async def __aenter__(self) -> Self:
        self._router.on_resume.append(self._may_admit.set)
        self._admitting = asyncio.create_task(self._admit())
        self._admitting.add_done_callback(lambda _: self._has_changed.set())
        return self

    async def __aexit__(self, *_: object) -> None:
        await cancel([self._admitting, *(admitted.task for admitted in self._queue)])

    async def state_dict(self) -> dict[str, Any]:
        admitted = sorted((each.number, each.version) for each in [*self._chosen, *self._queue])
        return {
            "next_group": self._next_number,
            "admitted": [*admitted, *self._to_restore],
            "taken_lengths": list(self._taken_lengths.items()),
        } | await super().state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        # A synchronous run, or an earlier release, took its groups in order and did not record their versions.
        first = state.get("groups_taken", 0)
        numbers = range(first, first + len(state.get("in_flight", [])))
        in_order = zip(numbers, itertools.repeat(_UNKNOWN_VERSION))
        self._to_restore = [(number, version) for number, version in state.get("admitted", in_order)]
        self._next_number = state.get("next_group", numbers.stop)
        self._taken_lengths = dict(state.get("taken_lengths", []))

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
            step, missing = self._order.first_incomplete_step(self._queue, self._next_step)
            # A lead that is a fraction admits only that share of its last batch.
            beyond_the_lead = max(step - 1 - self._router.weight_version - self._lead, 0)
            missing -= round(beyond_the_lead * self._order.useful_groups)
            if step <= self._run.steps and missing > 0:
                self._being_drawn = missing
                for example in await self._draw(step, missing):
                    self._add(example)
                self._being_drawn = 0
            else:
                self._may_admit.clear()
                await self._may_admit.wait()

    def _deadline(self, version: int) -> int:
        """Returns the last step that may train on a group whose oldest token is from this version of the weights."""
        return min(version + 1 + self._rollout.max_staleness, self._run.steps)

    def _add(self, example: Example) -> None:
        """Adds a prompt to the queue of those awaiting training, and starts to sample its answers."""
        if self._to_restore:
            number, version = self._to_restore.pop(0)
        else:
            number, version = self._next_number, self._router.weight_version
            self._next_number += 1
        seed = Seed.of(self._run.seed, "running", number)
        self._queue.append(
            _Admitted(self._deadline(version), example=example, number=number, version=version, seed=seed)
        )
        self._start(self._queue[-1])

    def _start(self, admitted: _Admitted, is_urgent: bool = False) -> None:
        """Starts the task that samples and scores a group. If that fails, the step that takes the group raises."""

        async def answer() -> ScoredGroup:
            example = admitted.example
            preparing = self._prompts.prepare([example], f"running.{admitted.number}")
            scored, _ = await all_of([self._answer(example, admitted.seed, is_urgent), preparing])
            assert scored is not None
            admitted.is_useless = not self._is_useful(scored)
            if admitted.is_useless:
                self._may_admit.set()  # to draw a replacement
            return scored

        def finish(_: object) -> None:
            admitted.is_finished = True
            self._has_changed.set()

        admitted.is_finished = admitted.is_useless = False
        admitted.task = asyncio.create_task(answer())
        admitted.task.add_done_callback(finish)

    async def _gather(self, step: int) -> StepGroups:
        if self._rollout.lead == "auto":
            self._adjust_lead()
        metrics: Metrics = {"train/lead": self._lead}
        while (places := self._choose(step)) is None:
            if self._admitting.done() and self._order.first_incomplete_step(self._queue, step)[0] == step:
                self._admitting.result()
            self._has_changed.clear()
            await self._has_changed.wait()
        self._chosen = [self._queue[place] for place in places]
        taken = set(self._chosen)
        self._queue = [each for each in self._queue if each not in taken]
        self._next_step += 1
        self._may_admit.set()  # with dynamic sampling, the groups that are left may fall into steps differently
        scored = [each.task.result() for each in self._chosen]
        return StepGroups(scored, [each.seed for each in self._chosen], metrics, places)

    def _choose(self, step: int) -> list[int] | None:
        """Returns the queue indices of a step's groups, or None if the step has to wait."""
        # Prompts that are about to join the queue need their share of the later steps too.
        versions = [version for _, version in self._to_restore]
        versions += [self._router.weight_version] * (self._being_drawn - len(versions))
        queue = [*self._queue, *(QueuedGroup(self._deadline(version)) for version in versions)]
        max_rows = (self._run.epochs or math.inf) * len(self._prompts.dataset)
        reorderable = self._prompts.reorderable(max_rows, self._order.max_groups * (self._rollout.max_staleness + 1))
        places = self._order.choose(queue, step, reorderable)
        chosen = [self._queue[place] for place in places or []]
        # This happens only after a resume, when a changed recipe or reward has moved a restored group to a later step.
        too_old = [each for each in chosen if each.task.result().oldest_version < self._oldest_version_for(step)]
        if too_old and not self._has_warned:
            log.warning("Some of the checkpoint's answers are too old for rollout.max_staleness, and are sampled anew")
            self._has_warned = True
        for admitted in too_old:
            self._start(admitted, is_urgent=True)
        return None if too_old else places

    def _adjust_lead(self) -> None:
        """Adjusts how many batches are sampled ahead of training. It is called when the trainer asks for a batch.

        That number grows by one if no batch is finished, and shrinks by one if several are. It does not grow for a
        wait for a deadline, since more groups in flight would only leave fewer steps free for the long ones.
        """
        ready, _ = self._order.first_incomplete_step([each for each in self._queue if each.is_finished], 0)
        if ready > 1:
            self._lead = max(self._lead - 1, 1)
        elif not ready and self._has_gathered:  # the trainer waits for the first batch whatever the lead
            self._lead = min(self._lead + 1, self._rollout.max_staleness)
            self._may_admit.set()
        self._has_gathered = True

    def _release(self, gathered: StepGroups, batch: Batch) -> None:
        for admitted, scored in zip(self._chosen, gathered.scored, strict=True):
            self._taken_lengths[admitted.number] = fmean(episode.sampled_tokens for episode in scored.episodes)
        self._chosen = []
        batch.metrics |= self._length_in_order()

    def _length_in_order(self) -> Metrics:
        """Returns the mean length of the answers as they were sampled, whatever the order of training, as a metric.

        A taken group's mean length waits in `_taken_lengths` until all groups that were drawn before it have been taken
        too. So the metric lags behind training, and a step that leaves the oldest group in the queue does not have it.
        """
        waiting = [*(each.number for each in self._queue[:1]), *(number for number, _ in self._to_restore[:1])]
        oldest = min(waiting, default=self._next_number)
        lengths = [self._taken_lengths.pop(number) for number in list(self._taken_lengths) if number < oldest]
        return {"train/answer_tokens_in_order": fmean(lengths)} if lengths else {}
