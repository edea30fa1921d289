"""Typed handles for calling workers and waiting for their results.

A worker is a plain object, in this process or in another. A call names a method of the worker's interface, as in
`handle.submit(Engine.pause)`, so mypy checks its arguments.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from enum import IntEnum, auto
from functools import partial
from pathlib import Path
from typing import Any, Concatenate, Protocol

from nemo_ext.core.errors import WorkerFailure
from nemo_ext.runtime.hangs import describe_hang
from nemo_ext.system.coroutines import wait_until_done
from nemo_ext.system.threads import WorkerThread

_GRACE_SECONDS = 2  # after a call fails, the time to wait for another failure that may have caused it


def uses_storage[F: Callable[..., Any]](method: F) -> F:
    """Marks a worker's method as reading or writing the model on disk, which gives its calls a longer timeout."""
    vars(method)["uses_storage"] = True
    return method


def returns_bulk[F: Callable[..., Any]](parts: int) -> Callable[[F], F]:
    """Marks a worker's method as returning a `HasBulk`, whose large arrays the caller need not receive.

    On Ray they become `parts` objects in the store of the worker's node, each of which is fetched whole. The caller
    owns them, so they outlive the worker's process. Other runtimes return the whole result.
    """

    def mark(method: F) -> F:
        vars(method)["bulk_parts"] = parts
        return method

    return mark


class Cause(IntEnum):
    """The reason why a call to a worker failed.

    When one worker of a collective fails, the others fail too. The lower a reason is in number, the likelier that its
    worker failed first.
    """

    DIED = auto()  # the worker's process ended
    RAISED = auto()  # the worker's method raised an exception
    LOST_A_PEER = auto()  # the method raised while it communicated with another worker


class Call[R](Future[R]):
    """The future of one call to a worker, which also records the worker's name, its log and the call's deadline."""

    def __init__(self, worker: str = "", seconds: float | None = None, log: tuple[Path, int] = (Path(), 0)) -> None:
        """Creates a pending call to the named worker, with a timeout of `seconds` from now, or none.

        `log` is the path of the worker's log, and that file's size in bytes before the call.
        """
        super().__init__()
        self.worker, self.log = worker, log
        self.deadline = None if seconds is None else time.monotonic() + seconds
        self.cause = Cause.RAISED  # why the call failed, if it has

    @property
    def seconds_left(self) -> float | None:
        """The seconds until the call's deadline, 0 if that has passed, or None if the call has no deadline."""
        return None if self.deadline is None else max(self.deadline - time.monotonic(), 0)


class Deferred[T]:
    """A value for `share` that is quicker to send as the call that computes it. It unpickles as that call's result.

    Only Ray leaves the call to the workers. Where they share the driver's machine, `computed` makes it just once.
    """

    def __init__(self, function: Callable[..., T], *args: Any) -> None:
        self.function, self.args = function, args

    def __reduce__(self) -> tuple:
        return self.function, self.args


def computed[T](argument: T | Deferred[T]) -> T:
    """Returns the result of a `Deferred` call, and any other value as it is."""
    return argument.function(*argument.args) if isinstance(argument, Deferred) else argument


class Handle[W](Protocol):
    """The interface for calling methods of one worker of type `W`, whichever process it lives in.

    The worker runs calls in the order of their submission, unless it was created to run several at a time.
    """

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call of the worker's `method`, and returns its future without waiting."""

    def share[T](self, argument: T | Deferred[T]) -> T:
        """Returns a stand-in for an argument that several workers will get, so that it is serialised only once.

        A worker that is called with the stand-in receives the original value.
        """


class Team[W](Protocol):
    """The interface to a group of workers, such as the trainer's ranks, on all of which each method is called together.

    Results are in the order of the workers.
    """

    def call[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Calls `method` on every worker with the same arguments, waits, and returns their results."""

    def submit[**P, R](
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[R]]:
        """Starts `method` on every worker with the same arguments, and returns their futures without waiting."""

    def scatter[S, **P, R](
        self,
        method: Callable[Concatenate[W, S, P], R],
        shares: Sequence[S],
        share_of_worker: Sequence[int],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        """Calls `method` on every worker with its own first argument, waits, and returns their results.

        Worker `i` gets `shares[share_of_worker[i]]`, followed by the arguments that all workers get.
        """

    def share[T](self, argument: T | Deferred[T]) -> T:
        """Returns a stand-in for an argument that several workers will get, so that it is serialised only once."""


class InProcess[W]:
    """A `Handle` for a worker object that lives in the calling process.

    Calls run one after another in a background thread or, with `at_once`, each in a thread of its own. They have no
    timeout.
    """

    def __init__(self, worker: W, at_once: bool = False) -> None:
        self._worker = worker
        self._thread = None if at_once else WorkerThread()

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call of the worker's `method` in a background thread, and returns its future without waiting."""
        call: Call[R] = Call()
        bound = partial(getattr(self._worker, method.__name__), *args, **kwargs)
        (self._thread or WorkerThread()).submit(bound, call)
        return call

    def share[T](self, argument: T | Deferred[T]) -> T:
        """Returns the argument itself, since a worker in this process needs no serialised copy."""
        return computed(argument)


def results[R](calls: Sequence[Call[R]]) -> list[R]:
    """Waits for calls to workers, and returns their results in order.

    If a call fails, this raises without waiting for the rest to finish, since they may be blocked on the failed worker
    in a collective. Of several failures, it raises the one most likely to be the cause. If the calls time out, it
    raises a WorkerFailure that says where each worker is stuck.
    """
    limits = [seconds for call in calls if (seconds := call.seconds_left) is not None]
    wait(calls, max(limits, default=None), FIRST_EXCEPTION)
    if any(_has_failed(call) for call in calls):
        wait(calls, _GRACE_SECONDS)
        min(filter(_has_failed, calls), key=lambda call: call.cause).result()
    if pending := [call for call in calls if not call.done()]:
        raise WorkerFailure(describe_hang({call.worker: call.log for call in pending}))
    return [call.result() for call in calls]


async def result_of[R](call: Call[R]) -> R:
    """Awaits one call to a worker and returns its result, without blocking the event loop.

    Raises the call's exception if it fails, and WorkerFailure if it times out.
    """
    await wait_until_done(call, call.seconds_left)
    return call.result() if call.done() else results([call])[0]


def _has_failed(call: Call[Any]) -> bool:
    return call.done() and call.exception() is not None
