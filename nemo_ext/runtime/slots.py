"""Defines slots, which say on which node and device a worker runs, and assigns them to the engine replicas."""

from dataclasses import dataclass

from nemo_ext.config.layout import Layout


@dataclass(frozen=True)
class Slot:
    """The place where one worker runs: a node, and either one of its GPUs or a share of its CPU cores."""

    node: str  # the runtime's id for the node
    host: str  # the node's IP address
    gpus: tuple[str, ...] = ()  # the ids of all the run's GPUs on this node; empty for a CPU slot
    index: int = 0  # the position of this slot's GPU in `gpus`

    @property
    def device(self) -> str:
        """The name of the torch device on which the worker runs, such as `cuda:3` or `cpu`."""
        return f"cuda:{self.index}" if self.gpus else "cpu"

    def environment(self, threads: int) -> dict[str, str]:
        """Returns the environment variables for a worker on this node and device: its visible GPUs and CPU threads.

        On a CPU, they also turn off `torch.compile`.
        """
        # Every rank sees all of the node's GPUs, which NCCL needs for NVLink.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(max(threads, 1))}
        return variables if self.gpus else variables | {"TORCHDYNAMO_DISABLE": "1"}


def replica_slots(layout: Layout, slots: list[Slot], is_separate: bool) -> list[list[Slot]]:
    """Returns where each engine replica runs: a slot (a node and a device) for each of the replica's ranks.

    Each replica gets consecutive GPUs. Those are the trainer's own or, if `is_separate`, the ones after the trainer's.
    Without GPUs, the replicas' ranks are spread evenly over the given slots.
    """
    size = layout.replica_ranks
    if not slots[0].gpus:
        total = layout.replicas * size
        slots = [slots[index * len(slots) // total] for index in range(total)]
    elif is_separate:
        slots = slots[layout.ranks :]
    return [slots[index * size : (index + 1) * size] for index in range(layout.replicas)]
