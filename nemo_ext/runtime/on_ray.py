"""The runtime for clusters, whose workers are Ray actors on any number of nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray

from nemo_ext.config.cluster import Cluster
from nemo_ext.core.errors import WorkerFailure
from nemo_ext.runtime.actors import Actor, Supervision
from nemo_ext.runtime.object_store import InObjectStore
from nemo_ext.runtime.ray_actor import RayActor
from nemo_ext.runtime.ray_placement import checked_nodes, cpu_slots, gpu_slots
from nemo_ext.runtime.ray_session import ray_session
from nemo_ext.runtime.slots import Slot


class RayRuntime:
    """A `Runtime` that starts workers as Ray actors on the given nodes. A Ray session must already be open."""

    store = InObjectStore

    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self._nodes = nodes

    def slots(self, cluster: Cluster, cpu_ranks: int) -> list[Slot]:
        if cluster.has_gpus:
            return gpu_slots(cluster, self._nodes)
        return cpu_slots(cpu_ranks, self._nodes[: cluster.nodes])

    def actor(self, name: str, slot: Slot, supervision: Supervision, concurrency: int = 1) -> Actor[Any]:
        return RayActor(name, supervision, slot.node, concurrency)


@contextmanager
def ray_runtime(cluster: Cluster, packages: list[str], supervision: Supervision) -> Iterator[RayRuntime]:
    """Opens a `RayRuntime` for the length of a `with` block, on a running Ray cluster or a new private one.

    The nodes are first checked for enough GPUs and for the `packages`. An error from Ray is raised as WorkerFailure.
    """
    try:
        with ray_session(cluster, supervision.logs):
            yield RayRuntime(checked_nodes(cluster, packages, supervision))
    except ray.exceptions.RayError as error:
        raise WorkerFailure(f"Ray failed: {error}") from error
