"""Runs users' own tools in one process, which they share. A thread cannot end a call that keeps the GIL; a kill can."""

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
from nemo_ext.envs.tools.deadline import timed_out, within
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.function import Tool
from nemo_ext.envs.tools.interface import RawContent, ToolFailure, as_content
from nemo_ext.system.child_process import ChildProcess, serve_parent
from nemo_ext.system.threads import WorkerThread
from nemo_ext.system.user_code import load_object

log = logging.getLogger(__name__)

_GRACE_SECONDS = 2  # for a process that is sound to report a time-out itself


class _Lost(Exception):
    """The process ended before it replied."""

    def __init__(self, failure: ToolFailure) -> None:
        self.failure = failure  # the call's own, if no other call can be to blame


class ToolProcess:
    """It starts on first use, and again after it has been killed or has died."""

    def __init__(self, paths: dict[str, str], frame: int, seconds: float) -> None:
        self._setup, self._seconds = (paths, frame, seconds), seconds
        self._entrance = threading.Lock()
        self._line: _Line | None = None

    def call(self, name: str, arguments: dict[str, Any], picture: Picture | Footage | None) -> RawContent:
        """The tool's result, or a ToolFailure."""
        request = (name, arguments, picture)
        with self._entrance:
            line = self._running()
            reply = line.submit(request)
        try:
            return self._awaited(reply, line)
        except _Lost as lost:
            if line.lost_calls == 1:
                raise lost.failure from None
        # Any of the calls in flight may have brought the process down, so each is made again by itself.
        with self._entrance:
            self._running().drain()
            line = self._running()
            try:
                return self._awaited(line.submit(request), line)
            except _Lost as lost:
                raise lost.failure from None

    def _awaited(self, reply: Future[RawContent], line: "_Line") -> RawContent:
        if not wait([reply], self._seconds + _GRACE_SECONDS).done:
            log.warning("The tools' process is stuck, and starts again without its state")
            line.close()
            raise _Lost(timed_out(self._seconds))
        return reply.result()

    def _running(self) -> "_Line":
        if self._line is None or self._line.is_closed:
            self._line = _Line(self._setup)
            weakref.finalize(self, self._line.close)
        return self._line


def _death() -> _Lost:
    return _Lost(ToolFailure("exception", "the tool's process died"))


class _Line:
    """One life of the process, with the calls that it has yet to answer."""

    def __init__(self, setup: tuple) -> None:
        self._child = ChildProcess("nemo_ext.envs.tools.process")
        self._child.connection.send((*setup, _ray_address()))
        if not self._child.has_started():
            self._child.kill()
            raise RunError("the tools' process did not start; its error is above")
        self._numbers, self._sender = itertools.count(), WorkerThread()  # sending blocks while the process is stuck
        self._pending: dict[int, Future[RawContent]] = {}
        self._closing, self.is_closed = threading.RLock(), False
        self.lost_calls = 0  # those in flight when it was closed
        threading.Thread(target=self._receive, daemon=True).start()

    def submit(self, request: tuple) -> Future[RawContent]:
        reply: Future[RawContent] = Future()
        with self._closing:
            if self.is_closed:
                self.lost_calls += 1
                reply.set_exception(_death())
            else:
                number = next(self._numbers)
                self._pending[number] = reply
                self._sender.submit(partial(self._child.connection.send, (number, *request)))
        return reply

    def drain(self) -> None:
        """Waits for the calls in flight. Each has a caller that closes the line if it is stuck."""
        wait(list(self._pending.values()))

    def close(self) -> None:
        with self._closing:
            if not self.is_closed:
                self.lost_calls = len(self._pending)
            self.is_closed = True
            self._child.kill()

    def _receive(self) -> None:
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
            self._pending.popitem()[1].set_exception(_death())


def _ray_address() -> str | None:
    ray = sys.modules.get("ray")
    return ray.get_runtime_context().gcs_address if ray and ray.is_initialized() else None


def _serve(parent: Connection) -> None:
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
            outcome = within(seconds, call)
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
