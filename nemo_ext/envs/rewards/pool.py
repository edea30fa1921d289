"""Runs a recipe's reward functions in processes of their own, while generation continues.

Plain functions run one call at a time in a process's main thread, so they need not be thread-safe and may use signals.
Each async function has its own processes, in which many calls wait at once.
"""

import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from nemo_ext.config.rewards import Reward
from nemo_ext.config.rollout import Rollout
from nemo_ext.core.errors import UserError
from nemo_ext.core.failures import CodeCall, Failure, Kind
from nemo_ext.data.sample import Sample
from nemo_ext.envs.guard import CallGuard
from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.functions import RewardFunction
from nemo_ext.envs.rewards.hosted import HostedRewards, Outcome
from nemo_ext.envs.rewards.judge import JUDGE, as_own_reward, check_judge
from nemo_ext.envs.rewards.score import details_of
from nemo_ext.envs.rewards.scores import Scores
from nemo_ext.system.coroutines import all_of, in_thread
from nemo_ext.system.threads import LoopThread
from nemo_ext.system.user_process.parent import Deadline, SharedArgument
from nemo_ext.system.user_process.pool import UserPool

_CONCURRENCY = 512  # the most calls of one function at a time, unless its entry sets that

# One call of a reward function, yet to be made. It takes the `call` method of the pool or the lease to make it on.
type _Call = Callable[[Callable[..., Awaitable[Any]]], Coroutine[Any, Any, bool]]


class Rewards:
    """All of a recipe's reward functions, with the processes that run them on groups of responses.

    The constructor loads each function and checks that it can be called. The processes exist only inside a `with`
    block, so `submit` must be called inside one.
    """

    def __init__(self, rewards: list[Reward], settings: Rollout) -> None:
        self._settings, self._judges = settings, [each for each in rewards if each.function == JUDGE]
        self._entries = [as_own_reward(each) if each.function == JUDGE else each for each in rewards]
        self._functions = [RewardFunction(each) for each in self._entries]
        names = [
            JUDGE if given.function == JUDGE else own.name for given, own in zip(rewards, self._functions, strict=True)
        ]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.weights = np.array([reward.weight for reward in rewards])
        self.is_task = [function.is_task for function in self._functions]
        self.counts_tokens = any(function.counts_tokens for function in self._functions)
        self.reads_environment = any(function.reads_environment for function in self._functions)
        self._deadlines = [
            Deadline(each.timeout, f"rewards.{index}.timeout")
            if each.timeout
            else Deadline(settings.reward_timeout, "rollout.reward_timeout")
            for index, each in enumerate(self._entries)
        ]

    def require_arguments(self, sample: Sample) -> None:
        """Raises UserError if no reward applies to the sample's source, or if one needs a column that it lacks."""
        functions = [function for function in self._functions if function.applies_to(sample.source)]
        if not functions:
            raise UserError(f"no reward has the row's source, {sample.source}, among its sources")
        for function in functions:
            function.require_arguments(sample)

    def check(self) -> None:
        """Raises UserError unless every LLM judge can grade an answer from this machine. Call this in the driver."""
        for judge in self._judges:
            check_judge(judge)

    def __enter__(self) -> Self:
        self._guards = [
            CallGuard(f"the reward {name}", entry.concurrency or _CONCURRENCY)
            for name, entry in zip(self.names, self._entries, strict=True)
        ]
        entries, workers = dict(enumerate(self._entries)), self._settings.reward_workers
        self._async_pools = {
            index: UserPool(self._guards[index].name, partial(HostedRewards, {index: entries.pop(index)}), workers)
            for index, function in enumerate(self._functions)
            if function.is_async
        }
        self._plain_pool = UserPool("the rewards", partial(HostedRewards, entries), workers, is_serial=True)
        self._pools = [*self._async_pools.values(), *([self._plain_pool] if entries else [])]

        async def start() -> None:
            for pool in self._pools:
                pool.start()

        self._thread = LoopThread()
        self._thread.submit(start()).result()
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.close([pool.close for pool in self._pools])

    def empty_scores(self, answers: int = 0) -> Scores:
        """Returns a blank table of scores for `answers` responses: all NaN, with no reward function applying yet."""
        shape = (answers, len(self._functions))
        return Scores(
            np.full(shape, np.nan), np.zeros(shape, bool), self.weights, names=self.names, is_task=self.is_task
        )

    def submit(self, problem: Problem, responses: Sequence[Response], is_urgent: bool = False) -> Future[Scores]:
        """Queues one group of responses for scoring, and returns a future for their scores.

        An urgent group goes ahead of the waiting groups that are not urgent. A response on which a function failed has
        no total, until `envs/blame.py` has decided whose fault that was.
        """
        return self._thread.submit(self._score(problem, responses, is_urgent))

    async def _score(self, problem: Problem, responses: Sequence[Response], is_urgent: bool) -> Scores:
        scores = replace(self.empty_scores(len(responses)), prompt_id=problem.id)
        plain: list[_Call] = []
        concurrent: list[Callable[[], Coroutine[Any, Any, Any]]] = []
        for column, function in enumerate(self._functions):
            if function.applies_to(problem.source):
                calls = await self._calls(scores, column, problem, responses, is_urgent)
                if function.is_async:
                    concurrent += [partial(call, self._async_pools[column].call) for call in calls]
                else:
                    plain += calls
        await all_of([self._call_in_turn(plain, is_urgent), *(call() for call in concurrent)])
        for row in np.flatnonzero(~scores.applies.any(1)).tolist():
            scores.calls.append(CodeCall("every reward", Failure(Kind.OUTAGE, "each returned None"), answer=row))
        return scores

    async def _call_in_turn(self, calls: Sequence[_Call], is_urgent: bool) -> None:
        """Makes a group's calls of plain functions one after another, in one process.

        After a call that hangs or crashes, the rest go to the back of the queue. Otherwise a prompt whose answers all
        hang would hold a process for as many timeouts, before other prompts could show that the function works.
        """
        remaining = list(reversed(calls))
        while remaining:
            with await self._plain_pool.lease(is_urgent) as lease:
                while remaining and await remaining.pop()(lease.call):
                    pass

    async def _calls(
        self, scores: Scores, column: int, problem: Problem, responses: Sequence[Response], is_urgent: bool
    ) -> list[_Call]:
        """Returns the calls that score a group with one function: one for each response, or one for them all.

        Each call writes its result into `scores`, and returns False if it hung or crashed.
        """
        function, guard, queued_at = self._functions[column], self._guards[column], time.monotonic()
        rows = range(len(responses))
        try:
            pictures = await in_thread(problem.pictures) if function.reads_images else []
        except UserError as error:  # an image's file has gone
            self._record(scores, column, rows, Failure(Kind.OUTAGE, str(error)), problem)
            return []
        needed, responses = function.without_unused_fields(problem, responses, pictures)
        shared = SharedArgument(needed)

        async def call(own: range, send: Callable[..., Awaitable[Any]]) -> bool:
            arguments = self._deadlines[column], HostedRewards.score, column, shared, responses[own.start : own.stop]
            outcome = await guard.run(partial(send, *arguments), problem.source, problem.id, is_urgent, queued_at)
            self._record(scores, column, own, outcome, problem)
            return not (isinstance(outcome, Failure) and outcome.kind in (Kind.HANG, Kind.CRASH))

        return [partial(call, own) for own in ([rows] if function.takes_groups else [rows[i : i + 1] for i in rows])]

    def _record(
        self, scores: Scores, column: int, rows: range, outcomes: list[Outcome] | Failure, problem: Problem
    ) -> None:
        """Writes the result of one call of a reward function into `scores`: for each response, a score or a failure."""
        if isinstance(outcomes, Failure):
            outcomes = [outcomes] * len(rows)
        for row, outcome in zip(rows, outcomes, strict=True):
            if outcome is None:
                continue
            scores.applies[row, column] = True
            failure = outcome if isinstance(outcome, Failure) else None
            scores.calls.append(CodeCall(self._guards[column].name, failure, answer=row))
            if isinstance(outcome, float):
                scores.values[row, column] = outcome
                for key, value in details_of(outcome).items():
                    scores.details.setdefault((column, key), np.full(len(scores.values), np.nan))[row] = value
