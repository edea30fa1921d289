"""Starts the trainer ranks and the engines, each in its place."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from nemo_ext.cluster.actors import Actor, ActorRanks, results
from nemo_ext.cluster.ray_session import ray_session
from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Cluster, Recipe
from nemo_ext.errors import UserError
from nemo_ext.requirements import require
from nemo_ext.rollout.refit import WeightSender

_RESERVATION_SECONDS = 120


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
        variables["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"  # Megatron's sequence parallelism relies on the launch order
        return variables if self.gpus else variables | {"TORCHDYNAMO_DISABLE": "1"}


@dataclass(frozen=True)
class Workers:
    ranks: ActorRanks
    engines: list[Actor]


@contextmanager
def start_workers(recipe: Recipe, layout: Layout, *, trains: bool, generates: bool) -> Iterator[Workers]:
    cluster = recipe.cluster
    with ray_session(cluster):
        nodes = _checked_nodes(cluster)
        slots = _gpu_slots(cluster, nodes) if cluster.has_gpus else _cpu_slots(layout.ranks, nodes[: cluster.nodes])
        cores = len(os.sched_getaffinity(0)) * cluster.nodes
        ranks = [slot.actor(f"trainer rank {rank}") for rank, slot in enumerate(slots)]
        starting = [
            actor.create(
                "nemo_ext.policy.worker:PolicyWorker",
                slot.environment(cores // len(slots)),
                recipe,
                layout,
                rank,
                slot.device,
            )
            for rank, (actor, slot) in enumerate(zip(ranks, slots, strict=True))
        ]
        engines = []
        replicas = (recipe.rollout.replicas or (len(slots) if cluster.has_gpus else 1)) if generates else 0
        for index in range(replicas):
            slot = slots[index * len(slots) // replicas]
            engines.append(slot.actor(f"engine {index}"))
            path = "nemo_ext.rollout.transformers_engine:TransformersEngine"
            starting.append(engines[-1].create(path, slot.environment(cores // replicas), recipe, slot.device))
        results(starting)
        workers = Workers(ActorRanks(ranks), engines)
        port = ranks[0].submit("open_store", slots[0].host).result()
        workers.ranks.call("start", slots[0].host, port, trains)
        workers.ranks.call("connect", WeightSender([engine.handle for engine in engines]))
        yield workers


def _checked_nodes(cluster: Cluster) -> list[dict[str, Any]]:
    """The nodes with enough GPUs, this one first, after checking their packages."""
    here = ray.get_runtime_context().get_node_id()
    alive = sorted(
        (node for node in ray.nodes() if node["Alive"]),
        key=lambda node: (node["NodeID"] != here, node["NodeManagerAddress"]),
    )
    nodes = [node for node in alive if node["Resources"].get("GPU", 0) >= cluster.gpus_per_node]
    if len(nodes) < cluster.nodes:
        found = [int(node["Resources"].get("GPU", 0)) for node in alive]
        raise UserError(
            f"the recipe needs cluster.nodes={cluster.nodes} with cluster.gpus_per_node={cluster.gpus_per_node}, "
            f"but the {len(alive)} nodes found have {found} GPUs"
        )
    if cluster.address is not None:  # a private Ray's workers share the driver's packages
        probes = [Slot(node["NodeID"], "").actor(node["NodeManagerHostname"]) for node in nodes]
        results([probe.create(f"{require.__module__}:require", {}) for probe in probes])
    return nodes


def _cpu_slots(ranks: int, nodes: list[dict[str, Any]]) -> list[Slot]:
    hosts = (nodes[rank * len(nodes) // ranks] for rank in range(ranks))
    return [Slot(node["NodeID"], node["NodeManagerAddress"]) for node in hosts]


def _gpu_slots(cluster: Cluster, nodes: list[dict[str, Any]]) -> list[Slot]:
    """Reserves whole nodes' worth of GPUs. Ranks fill a node before the next, so tensor parallelism stays on it."""
    group = placement_group([{"GPU": cluster.gpus_per_node}] * cluster.nodes, strategy="STRICT_SPREAD")
    if not group.wait(_RESERVATION_SECONDS):
        raise UserError(
            f"the cluster's GPUs did not come free within {_RESERVATION_SECONDS} s; is another job running?"
        )

    @ray.remote(num_cpus=0, num_gpus=cluster.gpus_per_node)
    def locate() -> tuple[str, tuple[str, ...]]:
        return ray.get_runtime_context().get_node_id(), tuple(map(str, ray.get_gpu_ids()))

    bundles = (PlacementGroupSchedulingStrategy(group, index) for index in range(cluster.nodes))
    gpus = dict(ray.get([locate.options(scheduling_strategy=bundle).remote() for bundle in bundles]))
    return [
        Slot(node["NodeID"], node["NodeManagerAddress"], gpus[node["NodeID"]], index)
        for node in nodes
        for index in range(len(gpus.get(node["NodeID"], ())))
    ]
