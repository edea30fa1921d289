"""Initialises torch.distributed and Megatron's process groups on a trainer rank."""

from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel

from nemo_ext.compat.megatron_on_cpu import adapt_megatron
from nemo_ext.config.layout import Layout


def join(store: dist.Store, rank: int, layout: Layout, device: torch.device, minutes: int, seed: int) -> None:
    """Initialises torch.distributed, Megatron's parallel groups and the random seeds for this trainer rank.

    All ranks must call it together, with the same rendezvous `store`. `minutes` is the timeout of a collective.
    """
    adapt_megatron()
    on_gpu = device.type == "cuda"
    if on_gpu:
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        store=store,
        rank=rank,
        world_size=layout.ranks,
        timeout=timedelta(minutes=minutes),
    )
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tensor,
        pipeline_model_parallel_size=layout.pipeline,
        virtual_pipeline_model_parallel_size=layout.virtual if layout.virtual > 1 else None,
        context_parallel_size=layout.context,
        expert_model_parallel_size=layout.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=minutes,
    )
    assert parallel_state.get_data_parallel_rank() == layout.data_rank(rank)
    torch.manual_seed(seed)
    tensor_parallel.model_parallel_cuda_manual_seed(seed)
