"""The keys for the machines, and for how the trainer is split over them."""

import os
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section


class Parallel(Section):
    """How the trainer splits the model. The ranks that remain are data parallel."""

    tensor: PositiveInt = 1
    """Tensor parallelism, always with sequence parallelism."""
    pipeline: PositiveInt = 1
    """Pipeline stages."""
    expert: PositiveInt = 1
    """Ranks that the experts are spread over."""
    context: PositiveInt = 1
    """Ranks that each micro-batch's tokens are split over, for long sequences."""
    virtual_stages: PositiveInt | Literal["auto"] = 1
    """A number of runs of layers on each pipeline stage, which leave it [less idle](speed.md#the-pipeline)."""
    stage_layers: list[PositiveInt] | Literal["balanced"] | None = None
    """A list of the layers in each of those runs. By default even; `balanced` also counts the head's work."""
    dispatcher: Literal["alltoall", "deepep"] = "alltoall"
    """What carries tokens to their experts: NCCL's all-to-all, or DeepEP, which must be installed."""

    @check_section(mode="after")
    def _has_what_it_divides(self) -> Self:
        if self.virtual_stages not in (1, "auto") and self.pipeline == 1:
            raise ValueError("virtual_stages needs parallel.pipeline above 1")
        if self.dispatcher == "deepep" and self.expert == 1:
            raise ValueError("dispatcher=deepep needs parallel.expert above 1")
        return self


class Cluster(Section):
    """The machines that a run uses, and what the plan may assume of them."""

    nodes: PositiveInt = 1
    """Machines in the run."""
    gpus_per_node: NonNegativeInt = 0
    """0 runs on the CPU."""
    cpu_ranks: PositiveInt | None = None
    """Trainer processes when there is no GPU. By default the fewest that the layout needs."""
    runtime: Literal["local", "ray"] | None = None
    """What [starts the workers](cluster.md#runtimes). By default `local`, on one node with no Ray cluster to join."""
    address: str | None = None
    """A running Ray cluster to join. By default `$RAY_ADDRESS`."""
    gpu_memory_gb: PositiveFloat = 80
    """Memory of each GPU, for the plan."""
    gpu_tflops: PositiveFloat = 989
    """Each GPU's dense bf16 peak, for `performance/mfu`. The default is an H100 SXM's."""
    host_memory_gb: PositiveFloat = 1000
    """Memory of each node, for the plan."""
    storage_gb_per_second: PositiveFloat = 1
    """What the file system gives the whole job. It sets the time allowed for saving and loading."""

    @property
    def has_gpus(self) -> bool:
        """Whether the recipe asks for any, whatever this machine has."""
        return self.gpus_per_node > 0

    @property
    def ray_address(self) -> str | None:
        """The Ray cluster to join, from the recipe or else `$RAY_ADDRESS`, if either names one."""
        return self.address or os.environ.get("RAY_ADDRESS")

    @property
    def runs_on_ray(self) -> bool:
        """Whether Ray starts the workers, by `runtime` or by its default."""
        return self.runtime == "ray" if self.runtime else self.nodes > 1 or bool(self.ray_address)

    @check_section(mode="after")
    def _local_is_one_machine(self) -> Self:
        if self.runtime == "local" and (self.nodes > 1 or self.address):
            raise ValueError("runtime=local runs on this machine alone; several nodes, or an address, need runtime=ray")
        return self
