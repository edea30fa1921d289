"""Runs a recipe's rewards in processes that can be killed, while generation goes on."""

import logging
import os
import queue
import signal
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from typing import Self

import numpy as np

from nemo_ext.config.schema import Recipe
from nemo_ext.errors import RunError
from nemo_ext.rewards.functions import Problem, Response, RewardFunction

log = logging.getLogger(__name__)

_START_SECONDS = 600


@dataclass(frozen=True)
class Scores:
    values: np.ndarray  # [answers, functions], before weighting; NaN where a function failed
    failures: list[str]


class _Worker:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe, self._timeout = recipe, recipe.rollout.reward_timeout
        self._start()

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "nemo_ext.rewards.worker", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ENABLE_AUTO_CONNECT": "0"},
                process_group=0,  # so that whatever a reward starts can be killed with it
                stdin=subprocess.DEVNULL,
            )
        self._connection.send((self._recipe.rewards, self._timeout))
        self._is_ready = False

    def run(self, function: int, problem: Problem, responses: Sequence[Response]) -> list[float | str]:
        outcomes: list[float | str] = []
        while len(outcomes) < len(responses):
            self._wait_until_ready()
            try:
                self._connection.send((function, problem, responses[len(outcomes) :]))
                # A little longer than an async function's own deadline, which costs no restart.
                while len(outcomes) < len(responses) and self._connection.poll(self._timeout * 1.1):
                    outcomes.append(self._connection.recv())
                reason = f"it took longer than rollout.reward_timeout={self._timeout:g} seconds"
            except (EOFError, ConnectionError):
                reason = "its process died"
            if len(outcomes) < len(responses):
                outcomes.append(reason)
                self.restart()
        return outcomes

    def _wait_until_ready(self) -> None:
        with suppress(EOFError, ConnectionError):
            self._is_ready = self._is_ready or (self._connection.poll(_START_SECONDS) and bool(self._connection.recv()))
        if not self._is_ready:
            raise RunError("a reward process did not start; its error is above")

    def restart(self) -> None:
        if self._process.returncode is not None:
            raise RunError("the rewards were shut down")
        self.kill()
        self._start()

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Rewards:
    """Constructing it checks that each function can be called. Its processes live within a `with` block."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._functions = [RewardFunction(reward) for reward in recipe.rewards]
        names = [function.name for function in self._functions]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.weights = np.array([reward.weight for reward in recipe.rewards])
        self.answer_needed_by = next((function.name for function in self._functions if function.needs_answer), None)
        if recipe.tools.environment and not any(function.reads_environment for function in self._functions):
            log.warning("No reward reads what %s gives; add `environment` to rewards", recipe.tools.environment)

    def __enter__(self) -> Self:
        self._workers = [_Worker(self._recipe) for _ in range(self._recipe.rollout.reward_workers)]
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(len(self._workers))
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.kill()
        self._threads.shutdown()
        for worker in self._workers:  # one may have been restarting
            worker.kill()

    def submit(self, problem: Problem, responses: Sequence[Response]) -> Future[Scores]:
        return self._threads.submit(self._score, problem, responses)

    def _score(self, problem: Problem, responses: Sequence[Response]) -> Scores:
        scores = Scores(np.full((len(responses), len(self._functions)), np.nan), [])
        worker = self._idle.get()
        try:
            for column, function in enumerate(self._functions):
                sent = problem if function.needs_row else replace(problem, row={})  # a row can hold its images
                for row, outcome in enumerate(worker.run(column, sent, responses)):
                    if isinstance(outcome, str):
                        scores.failures.append(f"the reward {function.path} failed on {problem.id}: {outcome}")
                    else:
                        scores.values[row, column] = outcome
        finally:
            self._idle.put(worker)
        return scores
