"""Slots, which are the places that workers take on a cluster's nodes."""

from dataclasses import dataclass

from nemo_ext.config.layout import Layout


@dataclass(frozen=True)
class Slot:
    """A GPU, or a share of a node's cores."""

    node: str
    host: str
    gpus: tuple[str, ...] = ()  # the run's GPUs on this node
    index: int = 0

    @property
    def device(self) -> str:
        """The slot's device, as torch names it."""
        return f"cuda:{self.index}" if self.gpus else "cpu"

    def environment(self, threads: int) -> dict[str, str]:
        """The variables for a worker in this slot."""
        # Every rank sees all of the node's GPUs, which NCCL needs for NVLink.
        variables = {"CUDA_VISIBLE_DEVICES": ",".join(self.gpus), "OMP_NUM_THREADS": str(max(threads, 1))}
        return variables if self.gpus else variables | {"TORCHDYNAMO_DISABLE": "1"}


def replica_slots(layout: Layout, slots: list[Slot], is_separate: bool) -> list[list[Slot]]:
    """Consecutive GPUs for each replica: the trainer's own, or those after them."""
    size = layout.replica_ranks
    if not slots[0].gpus:
        total = layout.replicas * size
        slots = [slots[index * len(slots) // total] for index in range(total)]
    elif is_separate:
        slots = slots[layout.ranks :]
    return [slots[index * size : (index + 1) * size] for index in range(layout.replicas)]
