"""A replica as actors: one for the engine, and for vLLM across nodes a follower on each further node or copy."""

import itertools
from typing import Any

from nemo_ext.config.parts import EngineSettings
from nemo_ext.core.errors import WorkerFailure
from nemo_ext.inference.engine import Engine
from nemo_ext.inference.vllm_options import Nodes, data_parallel_environment, vllm_environment
from nemo_ext.runtime.actors import Actor, Runtime, Supervision
from nemo_ext.runtime.handles import Call, results
from nemo_ext.runtime.slots import Slot

_TRANSFORMERS = "nemo_ext.inference.transformers_engine:TransformersEngine"
_VLLM = "nemo_ext.inference.vllm_engine:VllmEngine"
_DATA_PARALLEL = "nemo_ext.inference.data_parallel:DataParallelEngine"
_VLLM_FOLLOWER = "nemo_ext.inference.vllm_engine:VllmFollower"


class ActorReplica:
    """A `Replica` whose engine runs in a runtime's actors. `Replica` documents the methods."""

    def __init__(
        self,
        name: str,
        settings: EngineSettings,
        runtime: Runtime,
        slots: list[Slot],
        threads: int,
        supervision: Supervision,
    ) -> None:
        self._runtime = runtime
        self.name, self._settings, self._threads, self._supervision = name, settings, threads, supervision
        self._slots_by_node = [list(own) for _, own in itertools.groupby(slots, lambda slot: slot.node)]
        self._actors: list[Actor[Any]] = []

    @property
    def engine(self) -> Actor[Engine]:
        return self._actors[0]

    def start(self) -> list[Call[None]]:
        """Does not wait, so that all workers can start at once."""
        if self._settings.rollout.data_parallel > 1:
            return self._start_copies()
        self._actors = []
        for rank, own in enumerate(self._slots_by_node):
            name = f"{self.name} node {rank}" if rank else self.name
            self._actors.append(self._runtime.actor(name, own[0], self._supervision))
        first = self._slots_by_node[0][0]
        if self._settings.engine == "transformers":
            return [self.engine.create(_TRANSFORMERS, first.environment(self._threads), self._settings, first.device)]

        port = self.engine.free_port(first.host) if len(self._actors) > 1 else 0
        starting = []
        for rank, (actor, own) in enumerate(zip(self._actors, self._slots_by_node, strict=True)):
            environment = self._vllm_environment(own)
            nodes = Nodes(len(self._actors), rank, first.host, port)
            starting.append(actor.create(_VLLM_FOLLOWER if rank else _VLLM, environment, self._settings, nodes))
        return starting

    def _start_copies(self) -> list[Call[None]]:
        """An engine for each copy of attention, behind an actor that deals the requests out."""
        settings, first = self._settings, self._slots_by_node[0][0]
        self._actors = [self._runtime.actor(self.name, first, self._supervision)]
        port, starting = self.engine.free_port(first.host), []
        for own in self._slots_by_node:
            for on_its_node in range(len(own) // settings.tensor_ranks):
                copy = len(self._actors) - 1
                self._actors.append(self._runtime.actor(f"{self.name} copy {copy}", own[0], self._supervision))
                place = data_parallel_environment(settings.rollout.data_parallel, copy, on_its_node, first.host, port)
                starting.append(self._actors[-1].create(_VLLM, self._vllm_environment(own) | place, settings))
        return [*starting, self.engine.create(_DATA_PARALLEL, first.environment(threads=1), self._actors[1:])]

    def _vllm_environment(self, slots: list[Slot]) -> dict[str, str]:
        """For a process that drives these slots of one node."""
        environment = slots[0].environment(self._threads) | vllm_environment(self._settings, slots[0].host)
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(slot.gpus[slot.index] for slot in slots if slot.gpus)}

    def is_alive(self) -> bool:
        try:
            results([actor.ping() for actor in self._actors])
        except WorkerFailure:
            return False
        return True

    def kill(self) -> None:
        for actor in self._actors:
            actor.kill()

    def restart(self) -> None:
        self.kill()
        results(self.start())
