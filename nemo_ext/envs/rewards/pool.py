"""Runs a recipe's reward functions in worker processes, while generation continues.

A process can be killed and restarted, so a function that hangs or crashes fails only that call. LLM judges only wait
for a server, so they run on an event loop in the driver.
"""

import asyncio
import itertools
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from nemo_ext.config.rewards import Reward
from nemo_ext.config.rollout import Rollout
from nemo_ext.core.errors import RunError, UserError
from nemo_ext.data.sample import Sample
from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.functions import RewardFunction
from nemo_ext.envs.rewards.hangs import TimeoutTracker
from nemo_ext.envs.rewards.judge import Judge
from nemo_ext.envs.rewards.score import details_of
from nemo_ext.envs.rewards.scores import JUDGE, Scores
from nemo_ext.envs.rewards.worker import TIMED_OUT, Outcome
from nemo_ext.system.child_process import ChildProcess
from nemo_ext.system.threads import LoopThread

_NOT_CALLED = f"it was not called, since several times in a row {TIMED_OUT}"

# A group that waits to be scored. The first two items order the queue: urgent groups first, and then by arrival.
type _Job = tuple[bool, int, Problem, Sequence[Response], Future[Scores]]


class _Interrupted(Exception):
    """Raised when a reward call timed out or killed its worker process, and the process had to be restarted."""


class _Worker:
    """The driver's handle on one reward worker process, which it restarts after a timeout or a crash."""

    def __init__(self, rewards: dict[int, Reward], timeout: float) -> None:
        self._rewards, self._timeout = rewards, timeout
        self._start()

    def _start(self) -> None:
        self._child = ChildProcess("nemo_ext.envs.rewards.worker")
        self._connection, self._is_ready = self._child.connection, False
        self._connection.send((self._rewards, self._timeout))

    def run(self, function: int, problem: Problem, responses: Sequence[Response]) -> Iterator[list[Outcome]]:
        """Scores the responses with the reward function at index `function`, and yields each call's results.

        A result is a score, the reason for a failure, or None if the function does not apply. If a call hangs or kills
        the process, this restarts the process and raises `_Interrupted`.
        """
        self._wait_until_ready()
        remaining = len(responses)
        try:
            self._connection.send((function, problem, responses))
            # Wait a little longer than the timeout, so that an async function times out by itself without a restart.
            while remaining and self._child.wait_for_message(self._timeout * 1.1):
                outcomes = self._connection.recv()
                remaining -= len(outcomes)
                yield outcomes
            reason = TIMED_OUT
        except (EOFError, ConnectionError):
            reason = "its process died"
        if remaining:
            self.restart()
            raise _Interrupted(reason)

    def _wait_until_ready(self) -> None:
        self._is_ready = self._is_ready or self._child.has_started()
        if not self._is_ready:
            raise RunError("a reward process did not start; its error is above")

    def restart(self) -> None:
        """Replaces the process with a new one. Raises RunError if it has already been killed for shutdown."""
        if self._child.was_killed:
            raise RunError("the rewards were shut down")
        self.kill()
        self._start()

    def kill(self) -> None:
        self._child.kill()


class Rewards:
    """All of a recipe's reward functions, with the worker processes that run them on groups of responses.

    The constructor loads each function and checks that it can be called. The processes exist only inside a `with`
    block, so `submit` must be called inside one.
    """

    def __init__(self, rewards: list[Reward], settings: Rollout) -> None:
        self._settings = settings
        self._functions = [Judge(each) if each.function == JUDGE else RewardFunction(each) for each in rewards]
        self._judges = {column: each for column, each in enumerate(self._functions) if isinstance(each, Judge)}
        self._rewards = {column: each for column, each in enumerate(rewards) if column not in self._judges}
        names = [function.name for function in self._functions]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.weights = np.array([reward.weight for reward in rewards])
        self.is_task = [function.is_task for function in self._functions]
        self.counts_tokens = any(function.counts_tokens for function in self._functions)
        self.hangs = TimeoutTracker()
        self.reads_environment = any(function.reads_environment for function in self._functions)

    def require_arguments(self, sample: Sample) -> None:
        """Raises UserError if no reward applies to the sample's source, or if one needs a column that it lacks."""
        functions = [function for function in self._functions if function.applies_to(sample.source)]
        if not functions:
            raise UserError(f"no reward has the row's source, {sample.source}, among its sources")
        for function in functions:
            function.require_arguments(sample)

    def check(self) -> None:
        """Raises UserError unless this machine can use every LLM judge's server. Call this in the driver."""
        for judge in self._judges.values():
            judge.check()

    def __enter__(self) -> Self:
        for judge in self._judges.values():
            judge.open()
        if self._judges:
            self._judging = LoopThread()
        self._workers = [
            _Worker(self._rewards, self._settings.reward_timeout) for _ in range(self._settings.reward_workers)
        ]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._waiting: queue.PriorityQueue[_Job] = queue.PriorityQueue()
        self._numbers = itertools.count()
        self._threads = ThreadPoolExecutor(len(self._workers))
        return self

    def __exit__(self, *_: object) -> None:
        if self._judges:
            self._judging.close([judge.close for judge in self._judges.values()])
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:  # again, since a thread may have been restarting its worker
            worker.kill()

    def empty_scores(self, answers: int = 0) -> Scores:
        """Returns a blank table of scores for `answers` responses: all NaN, with no reward function applying yet."""
        shape = (answers, len(self._functions))
        return Scores(
            np.full(shape, np.nan), np.zeros(shape, bool), self.weights, names=self.names, is_task=self.is_task
        )

    def submit(self, problem: Problem, responses: Sequence[Response], is_urgent: bool = False) -> Future[Scores]:
        """Queues one group of responses for scoring, and returns a future for their scores.

        An urgent group goes ahead of the waiting groups that are not urgent.
        """
        scores: Future[Scores] = Future()
        self._waiting.put((not is_urgent, next(self._numbers), problem, responses, scores))
        self._threads.submit(self._score_next)
        return self._judging.submit(self._with_judge_scores(problem, responses, scores)) if self._judges else scores

    async def _with_judge_scores(
        self, problem: Problem, responses: Sequence[Response], others: Future[Scores]
    ) -> Scores:
        """Asks the LLM judges, and adds their scores to `others`, the scores from the other reward functions.

        This runs on the judges' event loop, so that no worker process is occupied while a judge replies.
        """
        judges = {column: judge for column, judge in self._judges.items() if judge.applies_to(problem.source)}
        verdicts = await asyncio.gather(*(judge.score(problem, responses) for judge in judges.values()))
        scores = await asyncio.shield(asyncio.wrap_future(others))
        for column, outcomes in zip(judges, verdicts, strict=True):
            for row, outcome in enumerate(outcomes):
                self._record(scores, row, column, outcome, problem)
        return scores

    def _score_next(self) -> None:
        """Scores the waiting group that has the highest priority, and completes its future."""
        *_, problem, responses, scores = self._waiting.get()
        try:
            scores.set_result(self._score(problem, responses))
        except Exception as error:
            scores.set_exception(error)

    def _score(self, problem: Problem, responses: Sequence[Response]) -> Scores:
        """Scores a group in an idle worker process, with each function that applies to it except the LLM judges."""
        scores = self.empty_scores(len(responses))
        worker = self._idle.get()
        try:
            for column, function in enumerate(self._functions):
                if isinstance(function, Judge):
                    scores.applies[:, column] = function.applies_to(problem.source)
                elif function.applies_to(problem.source):
                    for row, outcome in enumerate(self._outcomes(worker, column, problem, responses)):
                        self._record(scores, row, column, outcome, problem)
        finally:
            self._idle.put(worker)
        if not scores.applies.any(1).all():
            scores.failures.append(f"every reward returned None on {problem.id}")
        return scores

    def _outcomes(self, worker: _Worker, column: int, problem: Problem, responses: Sequence[Response]) -> list[Outcome]:
        """Runs one reward function on all of a group's responses, continuing after a call that hangs or crashes.

        If the function has timed out too often in a row, the remaining responses fail without being tried.
        """
        function, group = self._functions[column], object()
        assert isinstance(function, RewardFunction)
        outcomes: list[Outcome] = []

        def add(new: list[Outcome]) -> None:
            outcomes.extend(new)
            if any(outcome != TIMED_OUT for outcome in new):
                self.hangs.replied(column, problem.source)
                return
            for _ in new:
                self.hangs.timed_out(column, problem.source, group)

        while remaining := responses[len(outcomes) :]:
            if self.hangs.should_skip_calls(column, problem.source, group):
                return [*outcomes, *[_NOT_CALLED] * len(remaining)]
            try:
                for new in worker.run(column, *function.without_unused_fields(problem, remaining)):
                    add(new)
            except _Interrupted as interruption:
                add([str(interruption)] * (len(remaining) if function.takes_groups else 1))
        return outcomes

    def _record(self, scores: Scores, row: int, column: int, outcome: Outcome, problem: Problem) -> None:
        """Writes one reward function's result for one response into `scores`: a score with metrics, or a failure."""
        scores.applies[row, column] = outcome is not None
        if isinstance(outcome, str):
            reason = outcome.replace(TIMED_OUT, f"{TIMED_OUT}={self._settings.reward_timeout:g} seconds")
            scores.failures.append(f"the reward {self._functions[column].path} failed on {problem.id}: {reason}")
        elif outcome is not None:
            scores.values[row, column] = outcome
            for key, value in details_of(outcome).items():
                scores.details.setdefault((column, key), np.full(len(scores.values), np.nan))[row] = value
