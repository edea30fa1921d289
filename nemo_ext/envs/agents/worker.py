"""The process that agents run in. Coroutines share its main thread's loop, and each plain function has a thread."""

import asyncio
import inspect
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from urllib.parse import urlsplit

from nemo_ext.envs.agents.function import AgentFailure, AgentFunction, Outcome, as_reward
from nemo_ext.system.child_process import serve_parent
from nemo_ext.system.coroutines import in_thread
from nemo_ext.system.processes import allow_many_open_files

STALLED = "stalled"  # tells the parent that every episode here has been held up by one of them

_INTERRUPT = signal.SIGUSR2
_LOOKS_IN_A_TIMEOUT = 8


class _Blocking(BaseException):
    """Raised inside a coroutine that keeps the loop from all others. An `except Exception` does not catch it."""


class _Worker:
    def __init__(self, parent: Connection, agent: AgentFunction, timeout: float) -> None:
        self._parent, self._agent, self._timeout = parent, agent, timeout
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._sending = threading.Lock()

    def run(self) -> None:
        signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._watch_the_loop, daemon=True).start()
        self._send("ready")
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()

    def _listen(self) -> None:
        """A message without arguments ends an episode. The reply to that comes from here, whatever the agent does."""
        with suppress(EOFError, OSError):
            while True:
                number, arguments = self._parent.recv()
                if arguments is None:
                    self._send((number, AgentFailure("it was ended", is_a_hang=True)))
                    self._loop.call_soon_threadsafe(self._end, number)
                else:
                    self._loop.call_soon_threadsafe(self._start, number, arguments)
        os._exit(0)

    def _start(self, number: int, arguments: dict[str, Any]) -> None:
        self._tasks[number] = self._loop.create_task(self._play(number, partial(self._agent, arguments)))

    def _end(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.cancel()

    async def _play(self, number: int, call: Callable[[], Any]) -> None:
        outcome: Outcome
        try:
            returned = call() if self._agent.is_async else await in_thread(call)
            outcome = as_reward(await returned if inspect.isawaitable(returned) else returned)
        except _Blocking:
            reason = f"it blocked the event loop for {self._timeout / 2:g} seconds, half of rollout.agent_timeout"
            outcome = AgentFailure(reason, is_a_hang=True, trace=traceback.format_exc(-3))
        except BaseException as error:  # sys.exit() too
            outcome = AgentFailure(f"{error!r:.500}", trace=traceback.format_exc())
        if self._tasks.pop(number, None):
            self._send((number, outcome))

    def _watch_the_loop(self) -> None:
        """A loop that is only busy goes from task to task. One that is blocked stays in the same."""
        while True:
            has_turned = threading.Event()
            self._loop.call_soon_threadsafe(has_turned.set)
            task, since = None, time.monotonic()
            while not has_turned.wait(self._timeout / _LOOKS_IN_A_TIMEOUT):
                running = asyncio.current_task(self._loop)
                if running is not task:
                    task, since = running, time.monotonic()
                elif task and time.monotonic() - since >= self._timeout / 2:
                    signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
                    task = None
                self._send(STALLED)
            time.sleep(self._timeout / _LOOKS_IN_A_TIMEOUT)

    def _interrupt(self, *_: object) -> None:
        if asyncio.current_task(self._loop):
            raise _Blocking

    def _send(self, message: object) -> None:
        with self._sending:
            self._parent.send(message)


def _keep_from_proxies(url: str) -> None:
    """On a cluster with a proxy, clients would send it their requests for the endpoint too."""
    host = urlsplit(url).hostname or ""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*" and host not in direct.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{host}".lstrip(",")


def serve(parent: Connection) -> None:
    """Plays episodes until the parent ends."""
    path, options, timeout, base_url = parent.recv()
    _keep_from_proxies(base_url)  # before the agent is imported, since a client reads the variables when it is made
    allow_many_open_files()
    _Worker(parent, AgentFunction(path, options), timeout).run()


if __name__ == "__main__":
    serve_parent(serve)
