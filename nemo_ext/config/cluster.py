"""The recipe's `cluster` and `parallel` sections: the machines, and how the trainer splits the model over them."""

import os
from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from pydantic import model_validator as check_section

from nemo_ext.config.section import Section


class Parallel(Section):
    """The recipe's `parallel` section: the trainer's tensor, pipeline, expert and context parallelism.

    The data-parallel size has no key. It follows from these sizes and the number of trainer ranks.
    """

    tensor: PositiveInt = 1
    """The tensor-parallel size: the number of ranks that each layer's matrices are split over. Sequence parallelism is
    always used with it."""
    pipeline: PositiveInt = 1
    """The number of pipeline stages that the model's layers are split into."""
    expert: PositiveInt = 1
    """The expert-parallel size: the number of ranks that each layer's experts are spread over."""
    context: PositiveInt = 1
    """The context-parallel size: the number of ranks that each micro-batch's tokens are split over. Use it for long
    sequences."""
    virtual_stages: PositiveInt | Literal["auto"] = 1
    """The number of separate chunks of layers on each pipeline stage. More chunks leave the pipeline
    [less idle](speed.md#the-pipeline)."""
    stage_layers: list[PositiveInt] | Literal["balanced"] | None = None
    """A list of the number of layers in each pipeline stage or, with virtual stages, in each chunk. By default the
    layers are divided evenly. `balanced` gives the last stage fewer, because it also computes the output head."""
    dispatcher: Literal["alltoall", "overlapped", "deepep"] = "alltoall"
    """How tokens are sent to the ranks that hold their experts. `alltoall` uses NCCL's all-to-all, `overlapped` runs
    that [beside the experts' computation](speed.md#fast-paths), and `deepep` uses DeepEP, which must be installed."""

    @check_section(mode="after")
    def _check_parallel_sizes(self) -> Self:
        if self.virtual_stages not in (1, "auto") and self.pipeline == 1:
            raise ValueError("virtual_stages needs parallel.pipeline above 1")
        if self.dispatcher != "alltoall" and self.expert == 1:
            raise ValueError(f"dispatcher={self.dispatcher} needs parallel.expert above 1")
        return self


class Cluster(Section):
    """The recipe's `cluster` section: the machines that a run uses, and the hardware figures that estimates assume."""

    nodes: PositiveInt = 1
    """The number of machines that the run uses."""
    gpus_per_node: NonNegativeInt = 0
    """The number of GPUs to use on each node. With 0, the run uses only CPUs."""
    cpu_ranks: PositiveInt | None = None
    """The number of trainer processes in a run without GPUs. The default is the fewest that the `parallel` keys
    need."""
    runtime: Literal["local", "ray"] | None = None
    """What [starts the worker processes](cluster.md#runtimes). The default is `local` on one node with no Ray cluster
    to join, and otherwise `ray`."""
    address: str | None = None
    """The address of a running Ray cluster to join. The default is `$RAY_ADDRESS`."""
    gpu_memory_gb: PositiveFloat = 80
    """The memory of each GPU in GB. `nemo-ext plan` checks its estimates against it, and the default of
    `rollout.tensor` depends on it."""
    gpu_tflops: PositiveFloat = 989
    """Each GPU's peak speed in dense bf16 TFLOPS, for the metric `performance/mfu` and for estimates of a step's time.
    The default is an H100 SXM's."""
    host_memory_gb: PositiveFloat = 1000
    """The host memory of each node in GB, which `nemo-ext plan` checks its estimates against."""
    storage_gb_per_second: PositiveFloat = 1
    """The file system's speed for the whole job, in GB a second. It sets the time allowed for saving and loading."""

    @property
    def has_gpus(self) -> bool:
        """Whether the recipe asks for GPUs, regardless of whether this machine has any."""
        return self.gpus_per_node > 0

    @property
    def ray_address(self) -> str | None:
        """The address of the Ray cluster to join: `address`, or else `$RAY_ADDRESS`, or None if neither is set."""
        return self.address or os.environ.get("RAY_ADDRESS")

    @property
    def runs_on_ray(self) -> bool:
        """Whether the run's workers are Ray actors rather than local processes.

        Unless `runtime` says otherwise, they are whenever there are several nodes or a Ray cluster to join.
        """
        return self.runtime == "ray" if self.runtime else self.nodes > 1 or bool(self.ray_address)

    @check_section(mode="after")
    def _local_is_one_machine(self) -> Self:
        if self.runtime == "local" and (self.nodes > 1 or self.address):
            raise ValueError("runtime=local runs on this machine alone; several nodes, or an address, need runtime=ray")
        return self
