"""Starts the trainer ranks and the engines, each in its place."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_ext.cluster.actors import ActorRanks, Slot, results
from nemo_ext.cluster.ray_session import ray_session
from nemo_ext.cluster.replica import Replica
from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Cluster, Recipe
from nemo_ext.errors import UserError
from nemo_ext.requirements import packages_for, require
from nemo_ext.rollout.refit import Connection

log = logging.getLogger(__name__)

_POLICY_WORKER = "nemo_ext.policy.worker:PolicyWorker"
_TRAINER_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # sequence parallelism relies on the launch order
_RESERVATION_SECONDS = 120


@dataclass(frozen=True)
class Workers:
    ranks: ActorRanks
    engines: list[Replica]


@contextmanager
def start_workers(recipe: Recipe, layout: Layout, *, trains: bool) -> Iterator[Workers]:
    cluster = recipe.cluster
    with ray_session(cluster):
        nodes = _checked_nodes(recipe)
        slots = _gpu_slots(cluster, nodes) if cluster.has_gpus else _cpu_slots(layout.ranks, nodes[: cluster.nodes])
        replicas = replica_slots(recipe, layout, slots)
        cores = len(os.sched_getaffinity(0)) * cluster.nodes

        ranks, starting = [], []
        for rank, slot in enumerate(slots[: layout.ranks]):
            ranks.append(slot.actor(f"trainer rank {rank}"))
            environment = slot.environment(cores // layout.ranks) | _TRAINER_ENVIRONMENT
            starting.append(ranks[-1].create(_POLICY_WORKER, environment, recipe, layout, rank, slot.device))
        # On shared GPUs vLLM must size its cache, and fall asleep, before the trainer allocates anything.
        threads = cores // max(sum(map(len, replicas)), 1)
        engines = [Replica(f"engine {index}", recipe, own, threads) for index, own in enumerate(replicas)]
        results([*starting, *(future for engine in engines for future in engine.start())])

        workers = Workers(ActorRanks(ranks), engines)
        port = ranks[0].submit("open_store", slots[0].host).result()
        log.info("Trainer: %s", workers.ranks.call("start", slots[0].host, port, trains)[0])
        if engines:
            connection = Connection.of(recipe, [engine.handle for engine in engines], slots[0].host)
            log.info("Engine: %d x %s, refitted by %s transfer", len(engines), recipe.engine, connection.transport)
            workers.ranks.call("connect", connection)
        yield workers


def replica_slots(recipe: Recipe, layout: Layout, slots: list[Slot]) -> list[list[Slot]]:
    """Consecutive GPUs for each replica: the trainer's own, or those after them."""
    size = recipe.rollout.tensor
    if not recipe.cluster.has_gpus:
        total = layout.replicas * size
        slots = [slots[index * len(slots) // total] for index in range(total)]
    elif recipe.rollout.placement == "separate":
        slots = slots[layout.ranks :]
    return [slots[index * size : (index + 1) * size] for index in range(layout.replicas)]


def _checked_nodes(recipe: Recipe) -> list[dict[str, Any]]:
    """The nodes with enough GPUs, this one first, after checking their packages."""
    cluster = recipe.cluster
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
        results([probe.create(f"{require.__module__}:require", {}, packages_for(recipe)) for probe in probes])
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
