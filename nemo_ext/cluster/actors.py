"""Runs plain worker objects in Ray actors, and brings their errors back at once."""

import importlib
import os
from collections.abc import Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_ext.errors import RunError, UserError
from nemo_ext.ports import free_port
from nemo_ext.quiet import quiet_libraries


class _Host:
    """Imports its worker only once the environment is set, since torch reads that on import."""

    def create(self, path: str, environment: dict[str, str], arguments: bytes) -> None:
        os.environ.update(environment)
        quiet_libraries()
        module, _, name = path.partition(":")
        self._worker = getattr(importlib.import_module(module), name)(*ray.cloudpickle.loads(arguments))

    def free_port(self, host: str) -> int:
        return free_port(host)

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._worker, method)(*args)


class Actor:
    def __init__(self, name: str, **options: Any) -> None:
        self.name = name
        self.handle = ray.remote(_Host).options(num_cpus=0, **options).remote()

    def create(self, path: str, environment: dict[str, str], *args: Any) -> Future:
        return self._named(self.handle.create.remote(path, environment, ray.cloudpickle.dumps(args)))

    def submit(self, method: str, *args: Any) -> Future:
        return self._named(self.handle.call.remote(method, *args))

    def _named(self, reference: Any) -> Future:
        outcome: Future = Future()

        def settle(done: Future) -> None:
            if (error := done.exception()) is None:
                outcome.set_result(done.result())
            elif isinstance(cause := getattr(error, "cause", None), UserError | RunError):
                outcome.set_exception(cause)
            else:
                outcome.set_exception(RunError(f"{self.name} failed: {error}"))

        reference.future().add_done_callback(settle)
        return outcome


@dataclass(frozen=True)
class Slot:
    """A GPU, or a share of a node's cores."""

    node: str
    host: str
    gpus: tuple[str, ...] = ()  # the run's GPUs on this node
    index: int = 0

    def actor(self, name: str) -> Actor:
        return Actor(name, scheduling_strategy=NodeAffinitySchedulingStrategy(self.node, soft=False))

    @property
    def device(self) -> str:
        return f"cuda:{self.index}" if self.gpus else "cpu"

    def environment(self, threads: int) -> dict[str, str]:
        # Every rank sees all of the node's GPUs, which NCCL needs for NVLink.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(max(threads, 1))}
        return variables if self.gpus else variables | {"TORCHDYNAMO_DISABLE": "1"}


def results(futures: Sequence[Future]) -> list[Any]:
    """Raises as soon as one fails: the others may be waiting for it in a collective."""
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


class ActorRanks:
    def __init__(self, actors: Sequence[Actor]) -> None:
        self.actors = actors

    def call(self, method: str, *args: Any) -> list[Any]:
        return results([actor.submit(method, *args) for actor in self.actors])

    def scatter(self, method: str, shares: Sequence[Any], share_of_rank: Sequence[int], *args: Any) -> list[Any]:
        stored = [ray.put(share) for share in shares]  # once, however many ranks read it
        pairs = zip(self.actors, share_of_rank, strict=True)
        return results([actor.submit(method, stored[share], *args) for actor, share in pairs])
