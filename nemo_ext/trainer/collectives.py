"""A quick test that collective communication works between the trainer's ranks."""

import time

import torch
import torch.distributed as dist

from nemo_ext.core.errors import RunError


def check_collectives(device: torch.device) -> float:
    """Tests an all-to-all, an all-gather and an all-reduce, and returns the all-reduce's bus bandwidth in GB/s.

    Every rank must call it at the same time. Raises RunError if a result is wrong.
    """
    rank, ranks = dist.get_rank(), dist.get_world_size()
    everyone = torch.arange(ranks, dtype=torch.float32, device=device)
    exchanged, gathered = torch.empty_like(everyone), torch.empty_like(everyone)
    dist.all_to_all_single(exchanged, rank * ranks + everyone)
    dist.all_gather(list(gathered.split(1)), everyone[rank : rank + 1])
    payload = torch.full((2**26 if device.type == "cuda" else 2**18,), rank + 1.0, device=device)
    dist.all_reduce(payload.clone())  # an untimed warm-up, since the first call also opens the connections
    float(payload[0])  # reading a value waits for the device
    start = time.perf_counter()
    dist.all_reduce(payload)
    total = float(payload[-1])
    seconds = time.perf_counter() - start
    outcomes = {
        "all-to-all": torch.equal(exchanged, everyone * ranks + rank),
        "all-gather": torch.equal(gathered, everyone),
        "all-reduce": total == ranks * (ranks + 1) / 2 and bool((payload == total).all()),
    }
    if wrong := [name for name, is_right in outcomes.items() if not is_right]:
        raise RunError(f"{' and '.join(wrong)} gave a wrong result on rank {rank}")
    return payload.nbytes * 2 * (ranks - 1) / ranks / seconds / 1e9
