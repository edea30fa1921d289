"""Gives episodes to the agent's processes, so that one which raises, hangs or crashes costs only itself."""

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
from nemo_ext.system.coroutines import settled
from nemo_ext.system.threads import WorkerThread

log = logging.getLogger(__name__)

_GRACE_SECONDS = 10  # for a sound process to confirm that it has ended an episode
_MOST_STALLS = 4  # time-outs for which a process's word that it is held up is believed


class Attempt(Protocol):
    """One run of the agent, with a key of its own."""

    @property
    def arguments(self) -> dict[str, Any]:
        """Those of the agent's function."""

    @property
    def idle_since(self) -> float | None:
        """When it last had a reply, by `time.monotonic`. None while it waits for one."""


class _Lost(Exception):
    """The process ended before the episode."""


class _Process:
    """One life of a process. Its methods are for the event loop's thread."""

    def __init__(self, settings: Rollout, base_url: str, is_temporary: bool = False) -> None:
        self._settings, self._base_url, self._is_temporary = settings, base_url, is_temporary
        self._child, self._sender = ChildProcess("nemo_ext.envs.agents.worker"), WorkerThread()
        self._numbers = itertools.count()
        self._pending: dict[int, Future[Outcome]] = {}
        self._lock = threading.Lock()
        self._has_started: Future[bool] = Future()
        self._stalled_at = 0.0
        self._heirs: list[_Process] = []
        self._inherited = 0
        self.load, self.is_closed, self.lost_episodes, self.was_stuck = 0, False, 0, False
        self._send((settings.agent, settings.agent_options, settings.agent_timeout, base_url))
        threading.Thread(target=self._receive, daemon=True).start()

    async def play(self, attempt: Attempt) -> Outcome:
        self.load += 1
        try:
            await settled(self._has_started)
            if not self._has_started.result():
                raise RunError("the agent's process did not start; its error is above")
            return await self._play(attempt)
        finally:
            self.load -= 1
            if self._is_temporary and not self.load:
                self._end()

    def heir(self) -> "_Process":
        """Half of its lost episodes go to each of two new processes, until the one to blame is alone."""
        if not self._heirs:
            log.warning("The agent's process %s, and its episodes are played again", self.fate)
            self._heirs = [_Process(self._settings, self._base_url, is_temporary=True) for _ in range(2)]
        self._inherited += 1
        place = self._inherited % 2
        if self._heirs[place].is_closed:
            self._heirs[place] = _Process(self._settings, self._base_url, is_temporary=True)
        return self._heirs[place]

    @property
    def fate(self) -> str:
        return "was stuck" if self.was_stuck else "died"

    def close(self) -> None:
        self._end()
        for heir in self._heirs:
            heir.close()

    async def _play(self, attempt: Attempt) -> Outcome:
        number, outcome = next(self._numbers), Future[Outcome]()
        with self._lock:
            if self.is_closed:
                self.lost_episodes += 2  # it never ran here, so it cannot be to blame
                raise _Lost
            self._pending[number] = outcome
        self._send((number, attempt.arguments))
        try:
            began = time.monotonic()
            while not outcome.done() and (left := self._seconds_left(attempt, began)) > 0:
                await settled(outcome, left)
        finally:
            if is_unfinished := not outcome.done():
                self._send((number, None))
        if not is_unfinished:
            return outcome.result()
        await settled(outcome, _GRACE_SECONDS)
        if not outcome.done():
            self.was_stuck = True
            self._end()
        outcome.result()
        reason = f"it neither asked nor returned for rollout.agent_timeout={self._settings.agent_timeout:g} seconds"
        return AgentFailure(reason, is_a_hang=True)

    def _seconds_left(self, attempt: Attempt, began: float) -> float:
        """Neither waiting for the policy counts, nor being held up by another episode."""
        timeout, now = self._settings.agent_timeout, time.monotonic()
        if attempt.idle_since is None:
            return timeout
        since = max(attempt.idle_since, began)
        excused_until = min(self._stalled_at, since + _MOST_STALLS * timeout)
        return max(since, excused_until) + timeout - now

    def _send(self, message: object) -> None:
        self._sender.submit(partial(self._child.connection.send, message))  # sending blocks while it is stuck

    def _receive(self) -> None:
        self._has_started.set_result(self._child.has_started())
        try:
            with suppress(EOFError, OSError):
                while self._has_started.result():
                    self._take(self._child.connection.recv())
        finally:
            self._end()

    def _take(self, message: Any) -> None:
        if message == STALLED:
            self._stalled_at = time.monotonic()
            return
        with self._lock:
            outcome = self._pending.pop(message[0], None)
        if outcome:
            outcome.set_result(message[1])

    def _end(self) -> None:
        with self._lock:
            lost, self._pending, self.is_closed = list(self._pending.values()), {}, True
            self.lost_episodes += len(lost)
            self._child.kill()
        for outcome in lost:
            outcome.set_exception(_Lost())


class AgentPool:
    """`close` ends its processes."""

    def __init__(self, settings: Rollout, base_url: str) -> None:
        self._settings, self._base_url = settings, base_url
        self._processes = [_Process(settings, base_url) for _ in range(settings.agent_workers)]
        self._replaced: list[_Process] = []
        self._room = asyncio.Semaphore(settings.agent_concurrency)

    async def play(self, begin: Callable[[], Attempt]) -> Outcome:
        """`begin` is called again if another episode brings the process down."""
        async with self._room:
            process = self._least_busy()
            while True:
                try:
                    return await process.play(begin())
                except _Lost:
                    if process.lost_episodes == 1:
                        return AgentFailure(f"its process {process.fate}", is_a_hang=process.was_stuck)
                    process = process.heir()

    def close(self) -> None:
        """Kills them, with all that they have started."""
        for process in (*self._processes, *self._replaced):
            process.close()

    def _least_busy(self) -> _Process:
        for place, process in enumerate(self._processes):
            if process.is_closed:
                self._replaced.append(process)
                self._processes[place] = _Process(self._settings, self._base_url)
        return min(self._processes, key=lambda process: process.load)
