"""Starts the trainer ranks and the engines, each in its place."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_ext.cluster.actors import ActorRanks, Slot, Supervision, results
from nemo_ext.cluster.replica import Replica
from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Cluster, Recipe
from nemo_ext.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.policy.storage import storage_seconds
from nemo_ext.ray_session import cluster_address, ray_session
from nemo_ext.requirements import packages_for, require
from nemo_ext.rollout.refit import Connection, transport_for

log = logging.getLogger(__name__)

_POLICY_WORKER = "nemo_ext.policy.worker:PolicyWorker"
_TRAINER_ENVIRONMENT = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}  # sequence parallelism relies on the launch order
_RESERVATION_SECONDS = 120


class Workers:
    def __init__(self, recipe: Recipe, layout: Layout, logs: Path, trains: bool) -> None:
        self._recipe, self._layout, cluster = recipe, layout, recipe.cluster
        model = Pretrained(recipe.model.path)
        supervision = Supervision(logs, recipe.faults.timeout_minutes * 60, storage_seconds(recipe, model))
        nodes = _checked_nodes(recipe, supervision)
        slots = _gpu_slots(cluster, nodes) if cluster.has_gpus else _cpu_slots(layout.ranks, nodes[: cluster.nodes])
        cores, self._host = len(os.sched_getaffinity(0)) * cluster.nodes, slots[0].host
        if recipe.rollout.overlap and layout.replicas:
            cores //= 2  # trainer and engines work at once

        ranks, starting = [], []
        for rank, slot in enumerate(slots[: layout.ranks]):
            ranks.append(slot.actor(f"trainer rank {rank}", supervision))
            environment = slot.environment(cores // layout.ranks) | _TRAINER_ENVIRONMENT
            if recipe.kernels == "triton" and not cluster.has_gpus:
                environment["TRITON_INTERPRET"] = "1"
            starting.append(ranks[-1].create(_POLICY_WORKER, environment, recipe, layout, rank, slot.device))
        self.ranks = ActorRanks(ranks)
        # On shared GPUs vLLM must size its cache, and fall asleep, before the trainer allocates anything.
        threads = cores // max(layout.replicas * layout.replica_ranks, 1)
        replicas = enumerate(replica_slots(recipe, layout, slots))
        self.engines = [Replica(f"engine {index}", recipe, own, threads, supervision) for index, own in replicas]
        results([*starting, *(call for engine in self.engines for call in engine.start())])

        (port,) = results([ranks[0].submit("open_store", self._host)])
        self.ranks.call("join_at", self._host, port)
        self.bandwidth = self.ranks.call("check_collectives")[0]  # before any weight is read
        log.info("Trainer: %s", self.ranks.call("build", trains)[0])
        if self.engines:
            log.info(
                "Engine: %d x %s, refitted by %s transfer", len(self.engines), recipe.engine, transport_for(recipe)
            )
            self.connect()

    def connect(self) -> None:
        handles = [engine.handle for engine in self.engines]
        self.ranks.call(
            "connect", Connection(transport_for(self._recipe), handles, self._layout.replica_ranks, self._host)
        )


@contextmanager
def start_workers(recipe: Recipe, layout: Layout, logs: Path, *, trains: bool) -> Iterator[Workers]:
    logs.mkdir(parents=True, exist_ok=True)
    with ray_session(recipe.cluster, logs):
        yield Workers(recipe, layout, logs.absolute(), trains)


def replica_slots(recipe: Recipe, layout: Layout, slots: list[Slot]) -> list[list[Slot]]:
    """Consecutive GPUs for each replica: the trainer's own, or those after them."""
    size = layout.replica_ranks
    if not recipe.cluster.has_gpus:
        total = layout.replicas * size
        slots = [slots[index * len(slots) // total] for index in range(total)]
    elif recipe.rollout.placement == "separate":
        slots = slots[layout.ranks :]
    return [slots[index * size : (index + 1) * size] for index in range(layout.replicas)]


def _checked_nodes(recipe: Recipe, supervision: Supervision) -> list[dict[str, Any]]:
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
    if cluster_address(cluster):  # a private Ray's workers share the driver's packages
        probes = [Slot(node["NodeID"], "").actor(f"node {node['NodeManagerAddress']}", supervision) for node in nodes]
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
        # Ray's order is random, and a rank's neighbours and its network card follow from its GPU's number.
        ids = sorted(map(str, ray.get_gpu_ids()), key=lambda id: (len(id), id))
        return ray.get_runtime_context().get_node_id(), tuple(ids)

    bundles = (PlacementGroupSchedulingStrategy(group, index) for index in range(cluster.nodes))
    gpus = dict(ray.get([locate.options(scheduling_strategy=bundle).remote() for bundle in bundles]))
    return [
        Slot(node["NodeID"], node["NodeManagerAddress"], gpus[node["NodeID"]], index)
        for node in nodes
        for index in range(len(gpus.get(node["NodeID"], ())))
    ]
