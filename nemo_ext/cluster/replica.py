"""One copy of the engine: an actor, and for vLLM across nodes a follower on each further node."""

import itertools
from typing import Any

import ray

from nemo_ext.cluster.actors import Call, Slot, Supervision, results
from nemo_ext.config.schema import Recipe
from nemo_ext.errors import WorkerFailure
from nemo_ext.rollout.vllm_options import Nodes, vllm_environment


class Replica:
    def __init__(self, name: str, recipe: Recipe, slots: list[Slot], threads: int, supervision: Supervision) -> None:
        self._supervision = supervision
        self.name, self._recipe, self._threads = name, recipe, threads
        self._by_node = [list(own) for _, own in itertools.groupby(slots, lambda slot: slot.node)]

    def start(self) -> list[Call]:
        first = self._by_node[0][0]
        self._actors = [
            own[0].actor(self.name + f" node {rank}" * bool(rank), self._supervision)
            for rank, own in enumerate(self._by_node)
        ]
        if self._recipe.engine == "transformers":
            path = "nemo_ext.rollout.transformers_engine:TransformersEngine"
            return [self._actors[0].create(path, first.environment(self._threads), self._recipe, first.device)]
        port = ray.get(self.handle.free_port.remote(first.host)) if len(self._actors) > 1 else 0
        starting = []
        for rank, (actor, own) in enumerate(zip(self._actors, self._by_node, strict=True)):
            environment = own[0].environment(self._threads) | vllm_environment(self._recipe, own[0].host)
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(slot.gpus[slot.index] for slot in own if slot.gpus)
            path = f"nemo_ext.rollout.vllm_engine:{'VllmFollower' if rank else 'VllmEngine'}"
            starting.append(
                actor.create(path, environment, self._recipe, Nodes(len(self._actors), rank, first.host, port))
            )
        return starting

    def is_alive(self) -> bool:
        try:
            results([actor.submit("__repr__") for actor in self._actors])
        except WorkerFailure:
            return False
        return True

    def restart(self) -> None:
        for actor in self._actors:
            ray.kill(actor.handle)
        results(self.start())

    @property
    def handle(self) -> Any:
        return self._actors[0].handle

    def submit(self, method: str, *args: Any) -> Call:
        return self._actors[0].submit(method, *args)
