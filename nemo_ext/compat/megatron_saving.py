"""Saves a Megatron distributed checkpoint in a way that is safe in a background thread while training continues.

Megatron's own save uses the default process group, which training needs at the same time. Its asynchronous save needs
another package.
"""

import os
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

from nemo_ext.system.disk import full_disk_code

NEEDED_BY = {"megatron-core": "==0.21.*"}


class _Writer(checkpoint.FileSystemWriter):
    """torch's checkpoint writer, changed to raise a plain OSError on a full disk.

    torch raises "unexpected pos" while it handles that error, and the ranks exchange only the last error of a chain.
    """

    def write_data(self, plan: Any, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except Exception as error:
            if code := full_disk_code(error):
                raise OSError(code, os.strerror(code)) from None
            raise


def save_with_group(tensors: Sequence[ShardedTensor], common: dict[str, Any], folder: Path, group: Any) -> None:
    """Writes the checkpoint that Megatron's `dist_checkpointing.save` would, communicating only over `group`.

    Every rank of the process group must call it. `tensors` must include no replicated shards, since duplicates are not
    removed. `common` is the unsharded state, which rank 0 writes.
    """
    by_key: dict[str, list[Any]] = defaultdict(list)
    for tensor in tensors:
        by_key[tensor.key].append(tensor)
    if dist.get_rank() == 0:
        shared = ShardedObject("common_state", common, global_shape=(1,), global_offset=(0,))
        by_key[shared.unique_key].append(shared)
    checkpoint.save(
        mcore_to_pyt_state_dict(by_key),
        # Copying ahead would open a CUDA stream on this thread's current GPU, which is not the rank's GPU.
        storage_writer=_Writer(folder, per_thread_copy_ahead=0),
        planner=MCoreSavePlanner(
            dedup_replicated_tensors=False, flatten_state_dict=False, flatten_sharded_tensors=False
        ),
        process_group=group,
    )
    if dist.get_rank() == 0:
        strategy = TorchDistSaveShardedStrategy()
        save_config(CheckpointingConfig(strategy.backend, strategy.version), str(folder))
