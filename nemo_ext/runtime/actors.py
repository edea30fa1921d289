"""Actors, which are workers in processes of their own, and the runtime that starts them.

The two runtimes are `local.py` and `on_ray.py`. Deadlines, logs and the wording of failures are the same for both.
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
from nemo_ext.runtime.handles import Call, results
from nemo_ext.runtime.slots import Slot

_FORWARDED = ("NCCL_", "TORCH_NCCL_", "NVTE_", "HF_", "PYTORCH_", "FLASHINFER_")
_START_SECONDS = 600  # imports from a cold shared file system
_LOG_CHECK_SECONDS = 1  # a shared file system is slow to tell a size


@dataclass(frozen=True)
class Supervision:
    """Where workers write their logs, and how long a call may take."""

    logs: Path
    timeout: float  # seconds for any one call
    storage_seconds: float = 0  # more for one that reads or writes the model

    def seconds_for(self, method: Callable[..., Any]) -> float:
        """The time after which a call of this method counts as stuck."""
        if getattr(method, "uses_storage", False):
            return self.timeout + self.storage_seconds
        return self.timeout


class Actor[W](ABC):
    """A handle on a worker in a process of its own. The handle can be sent to other workers."""

    def __init__(self, name: str, supervision: Supervision) -> None:
        self.name, self._supervision = name, supervision
        self.log = supervision.logs / f"{name.replace(' ', '-')}.log"
        self._log_size, self._log_checked_at = 0, -math.inf

    def create(self, path: str, environment: dict[str, str], *args: Any) -> Call[None]:
        """Makes the worker. Its class is named as `module:Class`, so that the driver need not import it."""
        shared = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        seconds = max(self._supervision.timeout, _START_SECONDS)
        return self._ask(seconds, "create", (path, shared | environment, cloudpickle.dumps(args), self.log), {})

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call, without waiting for it."""
        seconds = self._supervision.seconds_for(method)
        return self._ask(seconds, "call", (method.__name__, seconds, *args), kwargs)

    def ping(self) -> Call[None]:
        """A call that fails if the process has died."""
        return self._ask(self._supervision.timeout, "answer", (), {})

    def free_port(self, host: str) -> int:
        """A port that is free on the actor's node."""
        return results([self._ask(_START_SECONDS, "free_port", (host,), {})])[0]

    @abstractmethod
    def share[T](self, argument: T) -> T:
        """As `Handle.share`."""

    @abstractmethod
    def kill(self) -> None:
        """Ends the actor's process."""

    @abstractmethod
    def _send(self, call: Call[Any], method: str, args: tuple, kwargs: dict[str, Any]) -> None:
        """Starts a method of the actor's `Host`, and settles `call` when that ends."""

    def _ask(self, seconds: float, method: str, args: tuple, kwargs: dict[str, Any]) -> Call[Any]:
        if time.monotonic() - self._log_checked_at > _LOG_CHECK_SECONDS:
            self._log_size = self.log.stat().st_size if self.log.exists() else 0
            self._log_checked_at = time.monotonic()
        call: Call[Any] = Call(self.name, seconds, (self.log, self._log_size))
        self._send(call, method, args, kwargs)
        return call

    def _fail(self, call: Call[Any], reason: str, worker_died: bool = False) -> None:
        call.worker_died = worker_died
        call.set_exception(WorkerFailure(f"{self.name} failed: {reason}. Its log is {self.log}"))


class Runtime(Protocol):
    """What starts a run's actors. They all end with the `with` block that made the runtime."""

    @property
    def store(self) -> Store:
        """Keeps a large value that several workers will read."""

    def slots(self, cluster: Cluster, cpu_ranks: int) -> list[Slot]:
        """A slot for each of the cluster's GPUs, or without GPUs for each of so many ranks."""

    def actor(self, name: str, slot: Slot, supervision: Supervision, concurrency: int = 1) -> Actor[Any]:
        """A new actor on the slot's node, which takes so many calls at once."""


class ActorTeam[W]:
    """Actors that make every call together."""

    def __init__(self, actors: Sequence[Actor[W]]) -> None:
        self._actors = actors
        self._in_order = threading.Lock()  # calls from two threads must reach every actor in the same order

    def call[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> list[R]:
        """Each gets the same arguments."""
        return results(self.submit(method, *args, **kwargs))

    def submit[**P, R](
        self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[R]]:
        """As `call`, without waiting."""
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
        """Each gets its share as the first argument."""
        pairs = zip(self._actors, share_of_worker, strict=True)
        with self._in_order:
            calls = [actor.submit(method, shares[index], *args, **kwargs) for actor, index in pairs]
        return results(calls)

    def share[T](self, argument: T) -> T:
        """As `Handle.share`."""
        return self._actors[0].share(argument)
