"""Typed handles on workers. A worker is a plain object, in this process or in a Ray actor.

A call names a method of the worker's interface, as in `handle.submit(Engine.pause)`, so mypy checks its arguments.
"""

import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Protocol

from nemo_ext.core.errors import WorkerFailure
from nemo_ext.runtime.hangs import describe_hang
from nemo_ext.system.coroutines import wait_until_done
from nemo_ext.system.threads import WorkerThread

_GRACE_SECONDS = 2  # for the failure that caused the others to come in


def uses_storage[F: Callable[..., Any]](method: F) -> F:
    """Marks a method that reads or writes the model, and so gets more time before it counts as stuck."""
    vars(method)["uses_storage"] = True
    return method


class Call[R](Future[R]):
    """A result on its way from a worker."""

    def __init__(self, worker: str = "", seconds: float | None = None, log: tuple[Path, int] = (Path(), 0)) -> None:
        """`log` is the worker's, with its length before the call."""
        super().__init__()
        self.worker, self.log = worker, log
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.worker_died = False

    @property
    def seconds_left(self) -> float | None:
        """None if it has no deadline."""
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


class Handle[W](Protocol):
    """One worker. Unless it was made to take several at once, it runs calls in the order of their submission."""

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call, without waiting for it."""

    def share[T](self, argument: T) -> T:
        """Stands for an argument that several workers get, so that it is sent once."""


class Team[W](Protocol):
    """Workers that make every call together. Results are in their order."""

    def call[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Each gets the same arguments."""

    def submit[**P, R](
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[R]]:
        """As `call`, without waiting."""

    def scatter[S, **P, R](
        self,
        method: Callable[Concatenate[W, S, P], R],
        shares: Sequence[S],
        share_of_worker: Sequence[int],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        """Each gets its share as the first argument."""

    def share[T](self, argument: T) -> T:
        """As `Handle.share`."""


class InProcess[W]:
    """A worker in this process. Its calls run in one thread, or if `at_once` in a thread each."""

    def __init__(self, worker: W, at_once: bool = False) -> None:
        self._worker = worker
        self._thread = None if at_once else WorkerThread()

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call, without waiting for it."""
        call: Call[R] = Call()
        bound = partial(getattr(self._worker, method.__name__), *args, **kwargs)
        (self._thread or WorkerThread()).submit(bound, call)
        return call

    def share[T](self, argument: T) -> T:
        """Nothing is sent."""
        return argument


def results[R](calls: Sequence[Call[R]]) -> list[R]:
    """Raises as soon as one fails, since the others may be waiting for it in a collective."""
    limits = [seconds for call in calls if (seconds := call.seconds_left) is not None]
    wait(calls, max(limits, default=None), FIRST_EXCEPTION)
    if any(_has_failed(call) for call in calls):
        wait(calls, _GRACE_SECONDS)
        cause = min(filter(_has_failed, calls), key=_is_a_consequence)
        cause.result()
    if pending := [call for call in calls if not call.done()]:
        raise WorkerFailure(describe_hang({call.worker: call.log for call in pending}))
    return [call.result() for call in calls]


async def result_of[R](call: Call[R]) -> R:
    """As `results`, for a coroutine."""
    await wait_until_done(call, call.seconds_left)
    return call.result() if call.done() else results([call])[0]


def _has_failed(call: Call[Any]) -> bool:
    return call.done() and call.exception() is not None


def _is_a_consequence(call: Call[Any]) -> tuple[bool, bool]:
    lost_a_peer = re.search("Connection (closed|reset)|NCCL|Broken pipe", str(call.exception()))
    return not call.worker_died, bool(lost_a_peer)
