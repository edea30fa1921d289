"""Runs plain worker objects in Ray actors, and brings their errors back at once."""

import faulthandler
import importlib
import math
import os
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Concatenate

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_ext.atomic import is_a_full_disk
from nemo_ext.errors import RunError, UserError, WorkerFailure
from nemo_ext.ports import free_port
from nemo_ext.processes import keep_signals_blocked
from nemo_ext.quiet import quiet_libraries
from nemo_ext.runtime.handles import Call, results

_FORWARDED = ("NCCL_", "TORCH_NCCL_", "NVTE_", "HF_", "PYTORCH_", "FLASHINFER_")
_START_SECONDS = 600  # imports from a cold shared file system
_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TILELANG_CACHE_DIR",  # flash-linear-attention imports it, and Megatron-Bridge imports that
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "MEGATRON_CONFIG_LOCK_DIR",
)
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


class _Host:
    """Imports its worker only once the environment is set, since torch reads that on import."""

    def create(self, path: str, environment: dict[str, str], arguments: bytes, log: Path) -> None:
        if not log.parent.is_dir():
            raise UserError(f"{socket.gethostname()} cannot see {log.parent}; put run.dir on a shared file system")
        self._log = log.open("a")
        for stream in (1, 2):
            os.dup2(self._log.fileno(), stream)
        faulthandler.enable(self._log)
        os.environ.update(_compile_caches(log.stem) | environment)
        keep_signals_blocked()
        quiet_libraries()
        module, _, name = path.partition(":")
        self._worker = getattr(importlib.import_module(module), name)(*ray.cloudpickle.loads(arguments))

    def free_port(self, host: str) -> int:
        return free_port(host)

    def answer(self) -> None:
        """Shows that the process lives."""

    def call(self, method: str, seconds: float, /, *args: Any, **kwargs: Any) -> Any:
        # A watchdog thread in C, so it writes the stacks even while a collective holds the interpreter.
        faulthandler.dump_traceback_later(0.9 * seconds, file=self._log)
        try:
            return getattr(self._worker, method)(*args, **kwargs)
        except Exception as error:
            if is_a_full_disk(error):  # a restart would not help, and the log may be on that disk
                raise RunError(f"a worker cannot {method}: {error}") from None
            traceback.print_exc(file=self._log)
            self._log.flush()
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()


def _compile_caches(worker: str) -> dict[str, str]:
    """On the node's own disk and for this worker alone: shared caches corrupt each other, and home may be read-only."""
    root = Path(tempfile.gettempdir()) / f"nemo-ext-{os.getuid()}" / worker
    return {name: str(root / name.lower()) for name in _CACHES}


def _reason_for_death(error: BaseException) -> str:
    """Ray's message names the actor line by line, and gives its reason last."""
    return f"its process died, perhaps for lack of memory (Ray says: {str(error).strip().splitlines()[-1]})"


class Actor[W]:
    """A handle on a worker in a process of its own. It can be sent to other workers."""

    def __init__(self, name: str, supervision: Supervision, **options: Any) -> None:
        self.name, self._supervision = name, supervision
        self.log = supervision.logs / f"{name.replace(' ', '-')}.log"
        self._log_size, self._log_checked_at = 0, -math.inf
        self._host = ray.remote(_Host).options(num_cpus=0, **options).remote()

    def create(self, path: str, environment: dict[str, str], *args: Any) -> Call[None]:
        """Makes the worker. Its class is named as `module:Class`, so that the driver need not import it."""
        shared = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        reference = self._host.create.remote(path, shared | environment, ray.cloudpickle.dumps(args), self.log)
        return self._watch(reference, max(self._supervision.timeout, _START_SECONDS))

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        """Starts a call, without waiting for it."""
        seconds = self._supervision.seconds_for(method)
        return self._watch(self._host.call.remote(method.__name__, seconds, *args, **kwargs), seconds)

    def share[T](self, argument: T) -> T:
        """Ray puts the value in the reference's place before a worker sees it."""
        return ray.put(argument)

    def ping(self) -> Call[None]:
        """Fails if the process has died."""
        return self._watch(self._host.answer.remote(), self._supervision.timeout)

    def free_port(self, host: str) -> int:
        """One that is free on the actor's node."""
        return ray.get(self._host.free_port.remote(host))

    def kill(self) -> None:
        """Ends its process."""
        ray.kill(self._host)

    def _watch(self, reference: Any, seconds: float) -> Call[Any]:
        if time.monotonic() - self._log_checked_at > _LOG_CHECK_SECONDS:
            self._log_size = self.log.stat().st_size if self.log.exists() else 0
            self._log_checked_at = time.monotonic()
        call: Call[Any] = Call(self.name, seconds, (self.log, self._log_size))
        reference.future().add_done_callback(partial(self._settle, call))
        return call

    def _settle(self, call: Call[Any], done: Future[Any]) -> None:
        if (error := done.exception()) is None:
            call.set_result(done.result())
        elif isinstance(cause := getattr(error, "cause", None), UserError | RunError):
            call.set_exception(cause)
        else:
            call.worker_died = isinstance(error, ray.exceptions.RayActorError)
            reason = _reason_for_death(error) if call.worker_died else repr(cause or error)
            call.set_exception(WorkerFailure(f"{self.name} failed: {reason}. Its log is {self.log}"))


@dataclass(frozen=True)
class Slot:
    """A GPU, or a share of a node's cores."""

    node: str
    host: str
    gpus: tuple[str, ...] = ()  # the run's GPUs on this node
    index: int = 0

    def actor(self, name: str, supervision: Supervision, **options: Any) -> Actor[Any]:
        """A new process on its node."""
        here = NodeAffinitySchedulingStrategy(self.node, soft=False)
        return Actor(name, supervision, scheduling_strategy=here, **options)

    @property
    def device(self) -> str:
        return f"cuda:{self.index}" if self.gpus else "cpu"

    def environment(self, threads: int) -> dict[str, str]:
        # Every rank sees all of the node's GPUs, which NCCL needs for NVLink.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(max(threads, 1))}
        return variables if self.gpus else variables | {"TORCHDYNAMO_DISABLE": "1"}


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
