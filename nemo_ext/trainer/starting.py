"""The entry point that creates a trainer rank in a worker process that has not imported Megatron yet."""

import os
from typing import Any

import torch

from nemo_ext.compat.megatron_importing import lean_imports
from nemo_ext.config.component_settings import TrainerSettings
from nemo_ext.config.layout import Layout
from nemo_ext.system.allocator import use_expandable_segments
from nemo_ext.system.numa import bind_to, local_cores
from nemo_ext.trainer.rank import Rank


def new_rank(settings: TrainerSettings, layout: Layout, rank: int, device: str) -> Rank:
    """Imports Megatron and returns a new `MegatronRank`.

    It starts faster than a plain import would, since it keeps Megatron from importing packages that are not needed.
    """
    if device.startswith("cuda"):
        use_expandable_segments()
        _bind_near_gpu(torch.device(device).index)
    with lean_imports():
        from nemo_ext.trainer.megatron_rank import MegatronRank

    return MegatronRank(settings, layout, rank, device)


def _bind_near_gpu(index: int) -> None:
    """Binds this process to the cores of a GPU's NUMA node where that helps, and says in the rank's log if it did."""
    gpus: list[Any] = [torch.cuda.get_device_properties(each) for each in range(torch.cuda.device_count())]
    addresses = [f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0" for gpu in gpus]
    if not (near := local_cores(addresses, os.sched_getaffinity(0))):
        print("Not bound to a NUMA node: the GPUs' nodes are unknown, or have too few of this job's cores", flush=True)
        return
    own = near[index]
    bind_to(own)
    torch.set_num_threads(max(min(torch.get_num_threads(), len(own) // near.count(own)), 1))
    print(f"Bound to the {len(own)} cores of GPU {index}'s NUMA node", flush=True)
