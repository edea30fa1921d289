"""The worker process that runs a user's agent, for many episodes at once.

An async agent's episodes share the main thread's event loop. A synchronous agent gets a thread for each episode.
"""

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

STALLED = "stalled"  # tells the parent that the event loop is not responding, which delays every episode here

_INTERRUPT = signal.SIGUSR2
_CHECKS_PER_TIMEOUT = 8


class _LoopBlocked(BaseException):
    """Raised inside an agent's coroutine to interrupt it when it has blocked the shared event loop for too long.

    It is a BaseException, so that the agent's own `except Exception` does not catch it.
    """


class _Worker:
    """Runs the agent for each episode that the parent process sends, and sends back the reward or the failure."""

    def __init__(self, parent: Connection, agent: AgentFunction, timeout: float) -> None:
        self._parent, self._agent, self._timeout = parent, agent, timeout
        self._loop = asyncio.new_event_loop()
        self._tasks: dict[int, asyncio.Task[None]] = {}
        self._sending = threading.Lock()

    def run(self) -> None:
        """Tells the parent process that this agent worker is ready, and runs the event loop for the agent's episodes.

        Two threads are started first. One reads the parent's requests, and the other watches for a blocked loop.
        """
        signal.signal(_INTERRUPT, self._interrupt)
        threading.Thread(target=self._listen, daemon=True).start()
        threading.Thread(target=self._watch_the_loop, daemon=True).start()
        self._send("ready")
        asyncio.set_event_loop(self._loop)
        self._loop.run_forever()

    def _listen(self) -> None:
        """Reads the parent's requests to start or cancel episodes, and exits the process when the connection closes.

        A request without arguments is a cancellation. This thread confirms it, so that the parent gets a reply even if
        the agent blocks the event loop.
        """
        with suppress(EOFError, OSError):
            while True:
                number, arguments = self._parent.recv()
                if arguments is None:
                    self._send((number, AgentFailure("it was ended", is_a_hang=True)))
                    self._loop.call_soon_threadsafe(self._cancel, number)
                else:
                    self._loop.call_soon_threadsafe(self._start, number, arguments)
        os._exit(0)

    def _start(self, number: int, arguments: dict[str, Any]) -> None:
        self._tasks[number] = self._loop.create_task(self._play(number, partial(self._agent, arguments)))

    def _cancel(self, number: int) -> None:
        if task := self._tasks.pop(number, None):
            task.cancel()

    async def _play(self, number: int, call: Callable[[], Any]) -> None:
        """Runs the agent for one episode and sends its reward or failure to the parent process, unless it was
        cancelled.
        """
        outcome: Outcome
        try:
            returned = call() if self._agent.is_async else await in_thread(call)
            outcome = as_reward(await returned if inspect.isawaitable(returned) else returned)
        except _LoopBlocked:
            reason = f"it blocked the event loop for {self._timeout / 2:g} seconds, half of rollout.agent_timeout"
            outcome = AgentFailure(reason, is_a_hang=True, trace=traceback.format_exc(-3))
        except BaseException as error:  # includes an agent's call of sys.exit()
            outcome = AgentFailure(f"{error!r:.500}", trace=traceback.format_exc())
        if self._tasks.pop(number, None):
            self._send((number, outcome))

    def _watch_the_loop(self) -> None:
        """Watches the event loop from another thread, and interrupts a task that blocks it for half of the timeout.

        A loop that is only busy moves from task to task, whereas a blocked one stays in the same task. In both cases
        the parent is sent `STALLED`, so that it does not time out the episodes that are waiting.
        """
        while True:
            has_responded = threading.Event()
            self._loop.call_soon_threadsafe(has_responded.set)
            task, since = None, time.monotonic()
            while not has_responded.wait(self._timeout / _CHECKS_PER_TIMEOUT):
                running = asyncio.current_task(self._loop)
                if running is not task:
                    task, since = running, time.monotonic()
                elif task and time.monotonic() - since >= self._timeout / 2:
                    signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
                    task = None
                self._send(STALLED)
            time.sleep(self._timeout / _CHECKS_PER_TIMEOUT)

    def _interrupt(self, *_: object) -> None:
        """The signal handler that raises `_LoopBlocked` inside the task that is running, if there is one."""
        if asyncio.current_task(self._loop):
            raise _LoopBlocked

    def _send(self, message: object) -> None:
        with self._sending:
            self._parent.send(message)


def _add_to_no_proxy(url: str) -> None:
    """Adds the URL's host to the `no_proxy` environment variables.

    On a cluster with an HTTP proxy, the agent's client would otherwise send its requests for the policy to the proxy.
    """
    host = urlsplit(url).hostname or ""
    direct = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if direct != "*" and host not in direct.split(","):
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{direct},{host}".lstrip(",")


def serve(parent: Connection) -> None:
    """Runs the agent worker process: loads the agent, and plays the parent's episodes until the parent ends."""
    path, options, timeout, base_url = parent.recv()
    _add_to_no_proxy(base_url)  # before importing the agent, since a client reads no_proxy when it is created
    allow_many_open_files()
    _Worker(parent, AgentFunction(path, options), timeout).run()


if __name__ == "__main__":
    serve_parent(serve)
