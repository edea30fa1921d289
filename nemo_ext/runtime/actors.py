"""Defines actors, which are workers in processes of their own, and the interface of the runtime that starts them.

The two runtimes are `local.py` and `on_ray.py`. This module holds what they share: timeouts, logs and the wording of
failures.
"""

import math
import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate, Protocol

import cloudpickle

from nemo_ext.config.cluster import Cluster
from nemo_ext.core.errors import WorkerFailure
from nemo_ext.core.stored import Store
from nemo_ext.runtime.handles import Call, Cause, Deferred, results
from nemo_ext.runtime.slots import Slot

# The driver's environment variables with these prefixes are passed on to every worker.
_FORWARDED_PREFIXES = ("NCCL_", "TORCH_NCCL_", "NVTE_", "NVSHMEM_", "HF_", "PYTORCH_", "FLASHINFER_")
_START_SECONDS = 600  # the least time allowed to start a worker, whose imports may come from a cold file system
_LOG_CHECK_SECONDS = 1  # a log's size is read at most this often, since that is slow on a shared file system


@dataclass(frozen=True)
class Supervision:
    """The log folder and the call timeouts that apply to a run's worker processes."""

    logs: Path  # the folder with one log file for each worker
    timeout: float  # the seconds allowed for any one call
    storage_seconds: float = 0  # extra seconds for a call that reads or writes the model on disk

    def seconds_for(self, method: Callable[..., Any]) -> float:
        """Returns the timeout in seconds for a call of a worker's `method`, longer for one marked `uses_storage`."""
        if getattr(method, "uses_storage", False):
            return self.timeout + self.storage_seconds
        return self.timeout


class Actor[W](ABC):
    """A handle for calling a worker object of type `W` that lives in a process of its own.

    `create` must be called first, to construct the worker. The handle can be sent to other workers.
    """

    def __init__(self, name: str, supervision: Supervision) -> None:
        self.name, self._supervision = name, supervision
        self.log = supervision.logs / f"{name.replace(' ', '-')}.log"
        self._log_size, self._log_checked_at = 0, -math.inf

    def create(self, path: str, environment: dict[str, str], *args: Any) -> Call[None]:
        """Starts constructing the worker object from `args` in the actor's process, and returns the call's future.

        `path` names the worker's class as `module:Class`, so that the driver need not import it. The process gets the
        variables in `environment`, and the driver's own for libraries such as NCCL.
        """
        shared = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED_PREFIXES)}
        seconds = max(self._supervision.timeout, _START_SECONDS)
        return self._call_host(seconds, "create", (path, shared | environment, cloudpickle.dumps(args), self.log), {})

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call of the worker's `method`, and returns its future without waiting."""
        seconds = self._supervision.seconds_for(method)
        return self._call_host(seconds, "call", (method.__name__, seconds, *args), kwargs)

    def ping(self) -> Call[None]:
        """Starts a call that does nothing, and returns its future, which fails if the worker's process has died."""
        return self._call_host(self._supervision.timeout, "answer", (), {})

    def free_port(self, host: str) -> int:
        """Returns a port that is free at the address `host` on the actor's node."""
        return results([self._call_host(_START_SECONDS, "free_port", (host,), {})])[0]

    @abstractmethod
    def share[T](self, argument: T | Deferred[T]) -> T:
        """Returns a stand-in for an argument that several workers will get, so that it is serialised only once."""

    @abstractmethod
    def kill(self) -> None:
        """Kills the actor's process."""

    @abstractmethod
    def _send(self, call: Call[Any], method: str, args: tuple, kwargs: dict[str, Any]) -> None:
        """Starts a remote call in the actor's process, and completes the future `call` when it ends.

        `method` is a method of `Host`, the object in that process that holds the worker.
        """

    def _call_host(self, seconds: float, method: str, args: tuple, kwargs: dict[str, Any]) -> Call[Any]:
        """Starts a remote call in the actor's process with a timeout of `seconds`, and returns the call's future.

        `method` is a method of `Host`, the object in that process that holds the worker. The future records the log's
        size, so that a report of a hang can skip what was logged before the call.
        """
        if time.monotonic() - self._log_checked_at > _LOG_CHECK_SECONDS:
            self._log_size = self.log.stat().st_size if self.log.exists() else 0
            self._log_checked_at = time.monotonic()
        call: Call[Any] = Call(self.name, seconds, (self.log, self._log_size))
        self._send(call, method, args, kwargs)
        return call

    def _fail(self, call: Call[Any], reason: str, cause: Cause = Cause.RAISED) -> None:
        """Fails `call` with a WorkerFailure that names the worker, the reason and the worker's log."""
        call.cause = cause
        call.set_exception(WorkerFailure(f"{self.name} failed: {reason}. Its log is {self.log}"))


class Runtime(Protocol):
    """The interface for placing and starting a run's worker processes, implemented locally and on Ray.

    A runtime is opened in a `with` block, and all its actors end with that block.
    """

    @property
    def store(self) -> Store:
        """A function that stores a large value for several workers to read, and returns a reference to it."""

    def slots(self, cluster: Cluster, cpu_ranks: int) -> list[Slot]:
        """Returns the places where workers can run: a slot for each GPU or, without GPUs, `cpu_ranks` CPU slots."""

    def actor(self, name: str, slot: Slot, supervision: Supervision, concurrency: int = 1) -> Actor[Any]:
        """Returns a handle for a new worker process on the node of `slot`, which runs up to `concurrency` calls at a
        time.
        """


class ActorTeam[W]:
    """A group of actors, such as the trainer's ranks, on all of which each method is called together.

    It implements `Team`. Results are in the order of the actors.
    """

    def __init__(self, actors: Sequence[Actor[W]]) -> None:
        self._actors = actors
        self._in_order = threading.Lock()  # calls from two threads must reach every actor in the same order

    def call[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Calls `method` on every actor with the same arguments, waits, and returns their results."""
        return results(self.submit(method, *args, **kwargs))

    def submit[**P, R](
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[R]]:
        """Starts `method` on every actor with the same arguments, and returns their futures without waiting."""
        with self._in_order:
            return [actor.submit(method, *args, **kwargs) for actor in self._actors]

    def scatter[S, **P, R](
        self,
        method: Callable[Concatenate[W, S, P], R],
        shares: Sequence[S],
        share_of_worker: Sequence[int],
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[R]:
        """Calls `method` on every actor with its own first argument, waits, and returns their results.

        Actor `i` gets `shares[share_of_worker[i]]`, followed by the arguments that all actors get.
        """
        pairs = zip(self._actors, share_of_worker, strict=True)
        with self._in_order:
            calls = [actor.submit(method, shares[index], *args, **kwargs) for actor, index in pairs]
        return results(calls)

    def share[T](self, argument: T | Deferred[T]) -> T:
        """Returns a stand-in for an argument that several actors will get, so that it is serialised only once."""
        return self._actors[0].share(argument)
