"""Megatron's save, for a thread beside the training.

Its own uses the default process group, which training needs meanwhile, and its asynchronous one needs another package.
"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import (
    MCoreSavePlanner,
    TorchDistSaveShardedStrategy,
    mcore_to_pyt_state_dict,
)
from torch.distributed import checkpoint

NEEDED_BY = {"megatron-core": "==0.21.*"}


def save_with_group(tensors: Sequence[ShardedTensor], common: dict[str, Any], folder: Path, group: Any) -> None:
    """Writes what `dist_checkpointing.save` would. `tensors` must hold no replica."""
    by_key: dict[str, list[Any]] = defaultdict(list)
    for tensor in tensors:
        by_key[tensor.key].append(tensor)
    if dist.get_rank() == 0:
        shared = ShardedObject("common_state", common, global_shape=(1,), global_offset=(0,))
        by_key[shared.unique_key].append(shared)
    checkpoint.save(
        mcore_to_pyt_state_dict(by_key),
        # Copying ahead would open a stream on this thread's GPU, which is not the rank's.
        storage_writer=checkpoint.FileSystemWriter(folder, per_thread_copy_ahead=0),
        planner=MCoreSavePlanner(
            dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
        ),
        process_group=group,
    )
    if dist.get_rank() == 0:
        strategy = TorchDistSaveShardedStrategy()
        save_config(CheckpointingConfig(strategy.backend, strategy.version), str(folder))
