"""Runs a user's own tools in one child process, which all their calls share.

A call that hangs while it holds the GIL cannot be stopped from another thread, but its process can be killed.
"""

import itertools
import logging
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

from PIL.Image import Image as Picture

from nemo_ext.core.errors import RunError
from nemo_ext.envs.tools.deadline import run_with_timeout, timed_out
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.function import Tool
from nemo_ext.envs.tools.interface import RawContent, ToolFailure, as_content
from nemo_ext.system.child_process import ChildProcess, serve_parent
from nemo_ext.system.threads import WorkerThread
from nemo_ext.system.user_code import load_object

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # extra time for a healthy process to report a timeout itself


class _ProcessLost(Exception):
    """Raised when the tools' child process died, or was killed for being stuck, before it replied to a call."""

    def __init__(self, failure: ToolFailure) -> None:
        self.failure = failure  # what the call fails with, if no other call can have been the cause


class ToolProcess:
    """Runs calls of a user's own tools in a child process, which starts on first use and restarts if it ends."""

    def __init__(self, paths: dict[str, str], frame: int, seconds: float) -> None:
        self._setup, self._seconds = (paths, frame, seconds), seconds
        self._submit_lock = threading.Lock()
        self._connection: _ToolConnection | None = None

    def call(self, name: str, arguments: dict[str, Any], picture: Picture | Footage | None) -> RawContent:
        """Runs the named tool in the child process and returns its result. Raises `ToolFailure` if the call fails.

        If the process dies or gets stuck with several calls in flight, each is retried alone in a new process, so that
        only the call which causes the problem fails.
        """
        request = (name, arguments, picture)
        with self._submit_lock:
            connection = self._running()
            reply = connection.submit(request)
        try:
            return self._wait_for_reply(reply, connection)
        except _ProcessLost as lost:
            if connection.lost_calls == 1:
                raise lost.failure from None
        # Any of the calls in flight may have crashed or hung the process, so each is retried alone.
        with self._submit_lock:
            self._running().drain()
            connection = self._running()
            try:
                return self._wait_for_reply(connection.submit(request), connection)
            except _ProcessLost as lost:
                raise lost.failure from None

    def _wait_for_reply(self, reply: Future[RawContent], connection: "_ToolConnection") -> RawContent:
        """Waits for the child process's reply to a tool call.

        If the process is stuck past the timeout, kills it and raises `_ProcessLost`.
        """
        if not wait([reply], self._seconds + _GRACE_SECONDS).done:
            log.warning("The tools' process is stuck, and starts again without its state")
            connection.close()
            raise _ProcessLost(timed_out(self._seconds))
        return reply.result()

    def _running(self) -> "_ToolConnection":
        """Returns the live child process that runs the user's tools, after starting a new one if necessary."""
        if self._connection is None or self._connection.is_closed:
            self._connection = _ToolConnection(self._setup)
            weakref.finalize(self, self._connection.close)
        return self._connection


def _process_died() -> _ProcessLost:
    return _ProcessLost(ToolFailure("exception", "the tool's process died"))


class _ToolConnection:
    """The connection to one child process that runs a user's tools, with the calls that it has yet to answer.

    It is never restarted: `ToolProcess` creates a new one when this one has closed.
    """

    def __init__(self, setup: tuple) -> None:
        self._child = ChildProcess("nemo_ext.envs.tools.process")
        self._child.connection.send((*setup, ray_address_of_this_process()))
        if not self._child.has_started():
            self._child.kill()
            raise RunError("the tools' process did not start; its error is above")
        self._numbers, self._sender = itertools.count(), WorkerThread()  # sending blocks while the process is stuck
        self._pending: dict[int, Future[RawContent]] = {}
        self._closing, self.is_closed = threading.RLock(), False
        self.lost_calls = 0  # the number of calls that got no reply because the process ended
        threading.Thread(target=self._receive, daemon=True).start()

    def submit(self, request: tuple) -> Future[RawContent]:
        """Sends a tool call to the child process, and returns a future that fails with `_ProcessLost` if that ends."""
        reply: Future[RawContent] = Future()
        with self._closing:
            if self.is_closed:
                self.lost_calls += 1
                reply.set_exception(_process_died())
            else:
                number = next(self._numbers)
                self._pending[number] = reply
                self._sender.submit(partial(self._child.connection.send, (number, *request)))
        return reply

    def drain(self) -> None:
        """Waits for all the tool calls in flight in the child process.

        This cannot hang, since each call's caller kills a stuck process.
        """
        wait(list(self._pending.values()))

    def close(self) -> None:
        """Kills the child process that runs the user's tools, and records how many calls were in flight."""
        with self._closing:
            if not self.is_closed:
                self.lost_calls = len(self._pending)
            self.is_closed = True
            self._child.kill()

    def _receive(self) -> None:
        """Completes each tool call's future as the child process replies, and fails the rest when that process ends."""
        with suppress(EOFError, OSError):
            while True:
                number, outcome = self._child.connection.recv()
                reply = self._pending.pop(number)
                if isinstance(outcome, ToolFailure):
                    reply.set_exception(outcome)
                else:
                    reply.set_result(outcome)
        self.close()
        while self._pending:
            self._pending.popitem()[1].set_exception(_process_died())


def ray_address_of_this_process() -> str | None:
    """Returns the address of the Ray cluster that this process is connected to, or None if there is none."""
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


def _serve(parent: Connection) -> None:
    """Runs the child process: loads the user's tools, and runs each call from the parent in its own thread."""
    paths, frame, seconds, ray_address = parent.recv()
    tools = {name: Tool(name, load_object(path, "tool", {}), frame) for name, path in paths.items()}
    if ray_address and "ray" in sys.modules:  # a tool may call actors of its own
        from nemo_ext.runtime.ray_session import join_the_drivers_ray

        join_the_drivers_ray(ray_address)
    parent.send("ready")
    sending = threading.Lock()

    def answer(number: int, call: Callable[[], RawContent]) -> None:
        outcome: RawContent | ToolFailure
        try:
            outcome = run_with_timeout(seconds, call)
        except ToolFailure as failure:
            outcome = failure
        with sending:
            parent.send((number, outcome))

    while True:
        number, name, arguments, picture = parent.recv()
        call = partial(_run, tools[name], arguments, picture)
        threading.Thread(target=answer, args=(number, call), daemon=True).start()


def _run(tool: Tool, arguments: dict[str, Any], picture: Picture) -> RawContent:
    return as_content(tool(arguments, picture))


if __name__ == "__main__":
    serve_parent(_serve)
