"""Chooses the nodes of a Ray cluster that a run uses, and the GPU or CPU slots on them where its workers run."""

from typing import Any

import ray
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.requirements import require
from nemo_ext.core.errors import UserError
from nemo_ext.runtime.actors import Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.runtime.slots import Slot

_RESERVATION_SECONDS = 120


def checked_nodes(cluster: Cluster, packages: list[str], supervision: Supervision) -> list[dict[str, Any]]:
    """Returns the Ray cluster's live nodes that have enough GPUs for the recipe, with the driver's node first.

    Raises UserError if there are too few, or if a node of a joined cluster lacks a supported version of one of the
    `packages`.
    """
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
    if cluster.ray_address:  # a private Ray's workers share the driver's packages
        probes = [RayActor[None](f"node {node['NodeManagerAddress']}", supervision, node["NodeID"]) for node in nodes]
        results([probe.create(f"{require.__module__}:require", {}, packages) for probe in probes])
    return nodes


def cpu_slots(ranks: int, nodes: list[dict[str, Any]]) -> list[Slot]:
    """Places `ranks` trainer ranks evenly on the nodes' CPUs, and returns each one's slot (its node and device)."""
    hosts = (nodes[rank * len(nodes) // ranks] for rank in range(ranks))
    return [Slot(node["NodeID"], node["NodeManagerAddress"]) for node in hosts]


def gpu_slots(cluster: Cluster, nodes: list[dict[str, Any]]) -> list[Slot]:
    """Reserves `cluster.gpus_per_node` GPUs on each of the run's nodes, and returns each one's slot (node and GPU).

    The slots are ordered node by node, so that neighbouring ranks, and with them tensor parallelism, stay on one node.
    Raises UserError if the GPUs do not become free in time.
    """
    group = placement_group([{"GPU": cluster.gpus_per_node}] * cluster.nodes, strategy="STRICT_SPREAD")
    if not group.wait(_RESERVATION_SECONDS):
        raise UserError(
            f"the cluster's GPUs did not come free within {_RESERVATION_SECONDS} s; is another job running?"
        )

    @ray.remote(num_cpus=0, num_gpus=cluster.gpus_per_node)
    def locate() -> tuple[str, tuple[str, ...]]:
        """Returns the id of the node that this Ray task runs on, and the sorted ids of the GPUs reserved there."""
        # Ray lists the GPUs in random order, but a GPU's number determines its neighbours and its network card.
        ids = sorted(map(str, ray.get_gpu_ids()), key=lambda id: (len(id), id))
        return ray.get_runtime_context().get_node_id(), tuple(ids)

    bundles = (PlacementGroupSchedulingStrategy(group, index) for index in range(cluster.nodes))
    gpus = dict(ray.get([locate.options(scheduling_strategy=bundle).remote() for bundle in bundles]))
    return [
        Slot(node["NodeID"], node["NodeManagerAddress"], gpus[node["NodeID"]], index)
        for node in nodes
        for index in range(len(gpus.get(node["NodeID"], ())))
    ]
