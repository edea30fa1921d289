"""Runs the episodes of a user's agent in worker processes, so that an error, hang or crash fails only one episode.

Many episodes share a process. If the process dies or gets stuck, its unfinished episodes are split between two new
processes and started again. This repeats until the episode that causes the failure is alone, and only that one fails.
"""

import asyncio
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from nemo_ext.config.rollout import Rollout
from nemo_ext.core.errors import RunError
from nemo_ext.envs.agents.function import AgentFailure, Outcome
from nemo_ext.envs.agents.worker import STALLED
from nemo_ext.system.child_process import ChildProcess
from nemo_ext.system.coroutines import wait_until_done
from nemo_ext.system.threads import WorkerThread

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10  # how long a worker has to confirm that it has cancelled an episode
_MOST_STALLS = 4  # a stalled event loop extends an episode's deadline by at most this many timeouts


class Attempt(Protocol):
    """One call of the user's agent function, with its own API key for the policy's endpoint."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments to call the agent function with."""

    @property
    def idle_since(self) -> float | None:
        """The `time.monotonic` time of the agent's last reply from the policy. None while it waits for a reply."""


class _ProcessLost(Exception):
    """Raised when a worker process ends before the episode that was sent to it has finished."""


class _Process:
    """The driver's handle on one agent worker process, which runs many episodes at once and is never restarted.

    Call the public methods only from the event loop's thread. A temporary process is killed once it has no episodes.
    """

    def __init__(self, settings: Rollout, base_url: str, is_temporary: bool = False) -> None:
        self._settings, self._base_url, self._is_temporary = settings, base_url, is_temporary
        self._child, self._sender = ChildProcess("nemo_ext.envs.agents.worker"), WorkerThread()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Outcome]] = {}
        self._lock = threading.Lock()
        self._has_started: Future[bool] = Future()
        self._stalled_at = 0.0  # when the worker last reported that its event loop was stalled
        self._retry_processes: list[_Process] = []
        self._retries = 0
        self.load, self.is_closed, self.lost_episodes, self.was_stuck = 0, False, 0, False
        self._send((settings.agent, settings.agent_options, settings.agent_timeout, base_url))
        threading.Thread(target=self._receive, daemon=True).start()

    async def play(self, attempt: Attempt) -> Outcome:
        """Runs one episode of the user's agent in this worker process, and returns its reward, its failure or None.

        Raises `_ProcessLost` if the process ends first.
        """
        self.load += 1
        try:
            await wait_until_done(self._has_started)
            if not self._has_started.result():
                raise RunError("the agent's process did not start; its error is above")
            return await self._play(attempt)
        finally:
            self.load -= 1
            if self._is_temporary and not self.load:
                self._end()

    def retry_process(self) -> "_Process":
        """Returns the temporary process in which to retry one of the episodes that this process lost when it ended.

        Calls alternate between two new processes. The episodes are thus halved at each failure, until the one that
        causes it is alone.
        """
        if not self._retry_processes:
            log.warning("The agent's process %s, and its episodes are played again", self.end_reason)
            self._retry_processes = [_Process(self._settings, self._base_url, is_temporary=True) for _ in range(2)]
        self._retries += 1
        place = self._retries % 2
        if self._retry_processes[place].is_closed:
            self._retry_processes[place] = _Process(self._settings, self._base_url, is_temporary=True)
        return self._retry_processes[place]

    @property
    def end_reason(self) -> str:
        """Why the process ended, in words for an error message."""
        return "was stuck" if self.was_stuck else "died"

    def close(self) -> None:
        """Kills this process and the temporary processes that retry its episodes."""
        self._end()
        for process in self._retry_processes:
            process.close()

    async def _play(self, attempt: Attempt) -> Outcome:
        """Sends an agent's episode to the worker process and waits for its result, cancelling it if the agent times
        out.

        If the worker does not confirm the cancellation in time, it counts as stuck and is killed.
        """
        number, outcome = next(self._numbers), Future[Outcome]()
        with self._lock:
            if self.is_closed:
                self.lost_episodes += 2  # a count of 1 would blame this episode, which never ran here
                raise _ProcessLost
            self._pending[number] = outcome
        self._send((number, attempt.arguments))
        try:
            began = time.monotonic()
            while not outcome.done() and (left := self._seconds_left(attempt, began)) > 0:
                await wait_until_done(outcome, left)
        finally:
            if is_unfinished := not outcome.done():
                self._send((number, None))
        if not is_unfinished:
            return outcome.result()
        await wait_until_done(outcome, _GRACE_SECONDS)
        if not outcome.done():
            self.was_stuck = True
            self._end()
        outcome.result()
        reason = f"it neither asked nor returned for rollout.agent_timeout={self._settings.agent_timeout:g} seconds"
        return AgentFailure(reason, is_a_hang=True)

    def _seconds_left(self, attempt: Attempt, began: float) -> float:
        """Returns the seconds until an episode exceeds `rollout.agent_timeout`.

        Time spent waiting for the policy does not count. Nor, up to a limit, does time in which another episode blocked
        the worker's event loop.
        """
        timeout, now = self._settings.agent_timeout, time.monotonic()
        if attempt.idle_since is None:
            return timeout
        since = max(attempt.idle_since, began)
        excused_until = min(self._stalled_at, since + _MOST_STALLS * timeout)
        return max(since, excused_until) + timeout - now

    def _send(self, message: object) -> None:
        self._sender.submit(partial(self._child.connection.send, message))  # sending blocks if the worker is stuck

    def _receive(self) -> None:
        """Reads the agent worker's replies, in a background thread, until the process ends."""
        self._has_started.set_result(self._child.has_started())
        try:
            with suppress(EOFError, OSError):
                while self._has_started.result():
                    self._handle_message(self._child.connection.recv())
        finally:
            self._end()

    def _handle_message(self, message: Any) -> None:
        if message == STALLED:
            self._stalled_at = time.monotonic()
            return
        with self._lock:
            outcome = self._pending.pop(message[0], None)
        if outcome:
            outcome.set_result(message[1])

    def _end(self) -> None:
        """Kills the process, and fails each of its unfinished episodes with `_ProcessLost`."""
        with self._lock:
            lost, self._pending, self.is_closed = list(self._pending.values()), {}, True
            self.lost_episodes += len(lost)
            self._child.kill()
        for outcome in lost:
            outcome.set_exception(_ProcessLost())


class AgentPool:
    """The worker processes that run a user's agent. The constructor starts them, and `close` kills them.

    At most `rollout.agent_concurrency` episodes run at once. A process that has ended is replaced.
    """

    def __init__(self, settings: Rollout, base_url: str) -> None:
        self._settings, self._base_url = settings, base_url
        self._processes = [_Process(settings, base_url) for _ in range(settings.agent_workers)]
        self._replaced: list[_Process] = []
        self._slots = asyncio.Semaphore(settings.agent_concurrency)

    async def play(self, begin: Callable[[], Attempt]) -> Outcome:
        """Runs one episode of the agent in the least busy process, and returns its reward or its failure.

        None means that the agent left the scoring to the recipe's rewards. `begin` creates a new attempt. It is called
        again for each retry, when the process ends and another episode may have been the cause.
        """
        async with self._slots:
            process = self._least_busy()
            while True:
                try:
                    return await process.play(begin())
                except _ProcessLost:
                    if process.lost_episodes == 1:
                        return AgentFailure(f"its process {process.end_reason}", is_a_hang=process.was_stuck)
                    process = process.retry_process()

    def close(self) -> None:
        """Kills the agent's worker processes, and every process that they have started."""
        for process in (*self._processes, *self._replaced):
            process.close()

    def _least_busy(self) -> _Process:
        """Replaces the processes that have ended, and returns the one with the fewest running episodes."""
        for place, process in enumerate(self._processes):
            if process.is_closed:
                self._replaced.append(process)
                self._processes[place] = _Process(self._settings, self._base_url)
        return min(self._processes, key=lambda process: process.load)
