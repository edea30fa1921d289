"""Runs a recipe's rewards in processes that can be killed, while generation goes on."""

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
from nemo_ext.envs.rewards.hangs import Hangs
from nemo_ext.envs.rewards.judge import Judge
from nemo_ext.envs.rewards.score import details_of
from nemo_ext.envs.rewards.scores import JUDGE, Scores
from nemo_ext.envs.rewards.worker import TIMED_OUT, Outcome
from nemo_ext.system.child_process import ChildProcess
from nemo_ext.system.threads import LoopThread

_NOT_CALLED = f"it was not called, since several times in a row {TIMED_OUT}"

type _Job = tuple[bool, int, Problem, Sequence[Response], Future[Scores]]  # the first two give their order


class _Interrupted(Exception):
    """The process had to be replaced during a call."""


class _Worker:
    def __init__(self, rewards: dict[int, Reward], timeout: float) -> None:
        self._rewards, self._timeout = rewards, timeout
        self._start()

    def _start(self) -> None:
        self._child = ChildProcess("nemo_ext.envs.rewards.worker")
        self._connection, self._is_ready = self._child.connection, False
        self._connection.send((self._rewards, self._timeout))

    def run(self, function: int, problem: Problem, responses: Sequence[Response]) -> Iterator[list[Outcome]]:
        """The outcomes of each call in turn. After one that hangs or kills the process, it raises."""
        self._wait_until_ready()
        remaining = len(responses)
        try:
            self._connection.send((function, problem, responses))
            # A little longer than an async function's own deadline, which costs no restart.
            while remaining and self._child.has_sent(self._timeout * 1.1):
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
        if self._child.was_killed:
            raise RunError("the rewards were shut down")
        self.kill()
        self._start()

    def kill(self) -> None:
        self._child.kill()


class Rewards:
    """Constructing it checks that each function can be called. Its processes live within a `with` block."""

    def __init__(self, rewards: list[Reward], settings: Rollout) -> None:
        self._settings = settings
        self._functions = [Judge(each) if each.function == JUDGE else RewardFunction(each) for each in rewards]
        self._judges = {column: each for column, each in enumerate(self._functions) if isinstance(each, Judge)}
        self._rewards = {column: each for column, each in enumerate(rewards) if column not in self._judges}
        names = [function.name for function in self._functions]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.weights = np.array([reward.weight for reward in rewards])
        self.counts_tokens = any(function.counts_tokens for function in self._functions)
        self.hangs = Hangs()
        self.reads_environment = any(function.reads_environment for function in self._functions)

    def require_arguments(self, sample: Sample) -> None:
        """Raises for a row that cannot be scored."""
        functions = [function for function in self._functions if function.applies_to(sample.source)]
        if not functions:
            raise UserError(f"no reward has the row's source, {sample.source}, among its sources")
        for function in functions:
            function.require_arguments(sample)

    def check(self) -> None:
        """What must be reachable from the machine that trains."""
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
        for worker in self._workers:  # one may have been restarting
            worker.kill()

    def no_scores(self, answers: int = 0) -> Scores:
        """Before any function has been called."""
        shape = (answers, len(self._functions))
        return Scores(np.full(shape, np.nan), np.zeros(shape, bool), self.weights, names=self.names)

    def submit(self, problem: Problem, responses: Sequence[Response], is_urgent: bool = False) -> Future[Scores]:
        """Starts to score one group. An urgent one goes before the others that wait."""
        scores: Future[Scores] = Future()
        self._waiting.put((not is_urgent, next(self._numbers), problem, responses, scores))
        self._threads.submit(self._score_next)
        return self._judging.submit(self._with_verdicts(problem, responses, scores)) if self._judges else scores

    async def _with_verdicts(self, problem: Problem, responses: Sequence[Response], others: Future[Scores]) -> Scores:
        """No process is held while a judge thinks."""
        judges = {column: judge for column, judge in self._judges.items() if judge.applies_to(problem.source)}
        verdicts = await asyncio.gather(*(judge.score(problem, responses) for judge in judges.values()))
        scores = await asyncio.shield(asyncio.wrap_future(others))
        for column, outcomes in zip(judges, verdicts, strict=True):
            for row, outcome in enumerate(outcomes):
                self._record(scores, row, column, outcome, problem)
        return scores

    def _score_next(self) -> None:
        *_, problem, responses, scores = self._waiting.get()
        try:
            scores.set_result(self._score(problem, responses))
        except Exception as error:
            scores.set_exception(error)

    def _score(self, problem: Problem, responses: Sequence[Response]) -> Scores:
        scores = self.no_scores(len(responses))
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
            if self.hangs.is_hopeless(column, problem.source, group):
                return [*outcomes, *[_NOT_CALLED] * len(remaining)]
            try:
                for new in worker.run(column, *function.needed_of(problem, remaining)):
                    add(new)
            except _Interrupted as interruption:
                add([str(interruption)] * (len(remaining) if function.takes_groups else 1))
        return outcomes

    def _record(self, scores: Scores, row: int, column: int, outcome: Outcome, problem: Problem) -> None:
        scores.applies[row, column] = outcome is not None
        if isinstance(outcome, str):
            reason = outcome.replace(TIMED_OUT, f"{TIMED_OUT}={self._settings.reward_timeout:g} seconds")
            scores.failures.append(f"the reward {self._functions[column].path} failed on {problem.id}: {reason}")
        elif outcome is not None:
            scores.values[row, column] = outcome
            for key, value in details_of(outcome).items():
                scores.details.setdefault((column, key), np.full(len(scores.values), np.nan))[row] = value
