"""One copy of the engine: an actor, and for vLLM across nodes a follower on each further node."""

import itertools
from concurrent.futures import Future
from typing import Any

import ray

from nemo_ext.cluster.actors import Slot
from nemo_ext.config.schema import Recipe
from nemo_ext.rollout.vllm_options import Nodes, vllm_environment


class Replica:
    def __init__(self, name: str, recipe: Recipe, slots: list[Slot], threads: int) -> None:
        self.name, self._recipe, self._threads = name, recipe, threads
        self._by_node = [list(own) for _, own in itertools.groupby(slots, lambda slot: slot.node)]

    def start(self) -> list[Future]:
        first = self._by_node[0][0]
        self._actors = [own[0].actor(self.name) for own in self._by_node]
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

    @property
    def handle(self) -> Any:
        return self._actors[0].handle

    def submit(self, method: str, *args: Any) -> Future:
        return self._actors[0].submit(method, *args)
