"""Runs plain worker objects in Ray actors, and brings their errors back at once."""

import faulthandler
import importlib
import os
import re
import socket
import tempfile
import threading
import time
import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_ext.atomic import is_a_full_disk
from nemo_ext.cluster.hangs import describe_hang
from nemo_ext.errors import RunError, UserError, WorkerFailure
from nemo_ext.ports import free_port
from nemo_ext.processes import keep_signals_blocked
from nemo_ext.quiet import quiet_libraries

_FORWARDED = ("NCCL_", "TORCH_NCCL_", "NVTE_", "HF_", "PYTORCH_", "FLASHINFER_")
_START_SECONDS = 600  # imports from a cold shared file system
_CACHES = (
    "TRITON_CACHE_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "VLLM_CACHE_ROOT",
    "FLASHINFER_WORKSPACE_BASE",
    "MEGATRON_CONFIG_LOCK_DIR",
)
_STORAGE_CALLS = ("build", "save", "load", "export", "export_adapter", "hash_written", "hash_share")
_GRACE_SECONDS = 2  # for the failure that caused the others to come in


@dataclass(frozen=True)
class Supervision:
    """Where workers write their logs, and how long a call may take."""

    logs: Path
    timeout: float  # seconds for any one call
    storage_seconds: float = 0  # more for one that reads or writes the model

    def seconds_for(self, method: str) -> float:
        """The time after which a call of this method counts as stuck."""
        return self.timeout + (self.storage_seconds if method in _STORAGE_CALLS else 0)


class _Host:
    """Imports its worker only once the environment is set, since torch reads that on import."""

    def create(self, path: str, environment: dict[str, str], arguments: bytes, log: Path, limits: Supervision) -> None:
        if not log.parent.is_dir():
            raise UserError(f"{socket.gethostname()} cannot see {log.parent}; put run.dir on a shared file system")
        self._log, self._limits = log.open("a"), limits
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

    def call(self, method: str, *args: Any) -> Any:
        # A watchdog thread in C, so it writes the stacks even while a collective holds the interpreter.
        faulthandler.dump_traceback_later(0.9 * self._limits.seconds_for(method), file=self._log)
        try:
            return getattr(self._worker, method)(*args)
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


class Call(Future):
    """A result on its way from an actor."""

    def __init__(self, actor: "Actor", reference: Any, timeout: float) -> None:
        super().__init__()
        self.actor, self.deadline, self.died = actor, time.monotonic() + timeout, False
        self.log_start = actor.log.stat().st_size if actor.log.exists() else 0
        reference.future().add_done_callback(self._settle)

    def _settle(self, done: Future) -> None:
        if (error := done.exception()) is None:
            self.set_result(done.result())
        elif isinstance(cause := getattr(error, "cause", None), UserError | RunError):
            self.set_exception(cause)
        else:
            self.died = isinstance(error, ray.exceptions.RayActorError)
            reason = _reason_for_death(error) if self.died else repr(cause or error)
            self.set_exception(WorkerFailure(f"{self.actor.name} failed: {reason}. Its log is {self.actor.log}"))


def _reason_for_death(error: BaseException) -> str:
    """Ray's message names the actor line by line, and gives its reason last."""
    return f"its process died, perhaps for lack of memory (Ray says: {str(error).strip().splitlines()[-1]})"


class Actor:
    def __init__(self, name: str, supervision: Supervision, **options: Any) -> None:
        self.name, self._supervision = name, supervision
        self.log = supervision.logs / f"{name.replace(' ', '-')}.log"
        self.handle = ray.remote(_Host).options(num_cpus=0, **options).remote()

    def create(self, path: str, environment: dict[str, str], *args: Any) -> Call:
        shared = {name: value for name, value in os.environ.items() if name.startswith(_FORWARDED)}
        arguments = ray.cloudpickle.dumps(args)
        reference = self.handle.create.remote(path, shared | environment, arguments, self.log, self._supervision)
        return Call(self, reference, max(self._supervision.timeout, _START_SECONDS))

    def submit(self, method: str, *args: Any) -> Call:
        return Call(self, self.handle.call.remote(method, *args), self._supervision.seconds_for(method))


@dataclass(frozen=True)
class Slot:
    """A GPU, or a share of a node's cores."""

    node: str
    host: str
    gpus: tuple[str, ...] = ()  # the run's GPUs on this node
    index: int = 0

    def actor(self, name: str, supervision: Supervision) -> Actor:
        return Actor(name, supervision, scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False))

    @property
    def device(self) -> str:
        return f"cuda:{self.index}" if self.gpus else "cpu"

    def environment(self, threads: int) -> dict[str, str]:
        # Every rank sees all of the node's GPUs, which NCCL needs for NVLink.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(max(threads, 1))}
        return variables if self.gpus else variables | {"TORCHDYNAMO_DISABLE": "1"}


def results(calls: Sequence[Call]) -> list[Any]:
    """Raises as soon as one fails, since the others may be waiting for it in a collective."""
    seconds = max((call.deadline for call in calls), default=0) - time.monotonic()
    wait(calls, max(seconds, 0), FIRST_EXCEPTION)
    if any(call.done() and call.exception() for call in calls):
        wait(calls, _GRACE_SECONDS)
        min((call for call in calls if call.done() and call.exception()), key=_is_a_consequence).result()
    if pending := [call for call in calls if not call.done()]:
        raise WorkerFailure(describe_hang({call.actor.name: (call.actor.log, call.log_start) for call in pending}))
    return [call.result() for call in calls]


def _is_a_consequence(call: Call) -> tuple[bool, bool]:
    return not call.died, bool(re.search("Connection (closed|reset)|NCCL|Broken pipe", str(call.exception())))


class ActorRanks:
    def __init__(self, actors: Sequence[Actor]) -> None:
        self.actors = actors
        self._in_order = threading.Lock()  # calls from two threads must reach every rank in the same order

    def call(self, method: str, *args: Any) -> list[Any]:
        with self._in_order:
            calls = [actor.submit(method, *args) for actor in self.actors]
        return results(calls)

    def scatter(self, method: str, shares: Sequence[Any], share_of_rank: Sequence[int], *args: Any) -> list[Any]:
        stored = [ray.put(share) for share in shares]  # once, however many ranks read it
        pairs = zip(self.actors, share_of_rank, strict=True)
        with self._in_order:
            calls = [actor.submit(method, stored[share], *args) for actor, share in pairs]
        return results(calls)
