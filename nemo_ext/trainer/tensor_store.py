"""Saves and loads the weights and the optimizer's state in Megatron's distributed checkpoint format.

Each rank writes and reads its own shards, so nothing is gathered.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException, FileSystemReader

from nemo_ext.compat.megatron_saving import save_with_group
from nemo_ext.core.errors import DiskFull, RunError
from nemo_ext.models.matrices import matrix_shape, rectangles
from nemo_ext.models.table import MTP_PREFIX, ParameterSlice, Shape, Split
from nemo_ext.system.disk import full_disk_code
from nemo_ext.system.hashing import hash_files
from nemo_ext.system.threads import WorkerThread
from nemo_ext.trainer.host_memory import finish_copies, host_bytes
from nemo_ext.trainer.optimizer import Optimizer
from nemo_ext.trainer.shards import is_first_copy, is_repeated

_ALIGNMENT = 16  # bytes


@dataclass(frozen=True)
class SavedModel:
    """One rank's share of a model in a checkpoint: the policy, its LoRA adapters or the multi-token prediction head."""

    param_slices: Sequence[ParameterSlice]
    shapes: dict[str, Shape]  # of the whole tensors, by name
    optimizer: Optimizer | None  # None if only the weights are saved or loaded
    counter: str = "updates"  # the name under which the optimizer's count of updates is stored


class TensorWriter:
    """Writes one trainer rank's shards of each checkpoint in a background thread, one checkpoint at a time.

    The thread has a process group of its own.
    """

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        """Creates the thread and process group with which a trainer rank writes checkpoints in the background.

        Every rank must construct its writer at the same time.
        """
        self._device, self._thread = device, WorkerThread()
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._snapshot: Tensor | None = None

    def start(self, models: Sequence[SavedModel], folder: Path, copies: bool) -> Future[dict[Path, str]]:
        """Starts writing this rank's weights and optimizer state to `folder`, in the background.

        The returned future gives the hash of each of this rank's files, or raises RunError. With `copies`, the tensors
        on the device are first copied to CPU memory, so they may change as soon as this returns. Optimizer state that
        is offloaded to the CPU is never copied.
        """
        tensors = [each for each in _sharded_state(models).values() if not each.replica_id]
        if copies:
            tensors = self._copied(tensors)
        updates = {model.counter: model.optimizer.updates for model in models if model.optimizer}
        return self._thread.submit(partial(self._write, tensors, updates, folder))

    def _copied(self, tensors: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        """Returns the tensors, with those on the device replaced by copies in a CPU buffer that every save reuses."""
        on_the_device = [each for each in tensors if each.data.device.type == self._device.type]
        sizes = [math.ceil(each.data.nbytes / _ALIGNMENT) * _ALIGNMENT for each in on_the_device]
        if self._snapshot is None:
            self._snapshot = host_bytes(sum(sizes), self._device)
        copies = []
        for tensor, buffer in zip(on_the_device, self._snapshot.split(sizes), strict=True):
            copy = buffer[: tensor.data.nbytes].view(tensor.dtype).view(tensor.local_shape)
            copies.append(replace(tensor, data=copy.copy_(tensor.data, non_blocking=True)))
        finish_copies(self._device)
        return copies + [each for each in tensors if each.data.device.type != self._device.type]

    def _write(self, tensors: Sequence[ShardedTensor], updates: dict[str, int], folder: Path) -> dict[Path, str]:
        """Writes this rank's checkpoint tensors and the counts of optimizer updates, and returns each file's hash."""
        try:
            save_with_group(tensors, updates, folder, self._group)
        except CheckpointException as error:
            for cause, _ in error.failures.values():
                if code := full_disk_code(cause):
                    raise DiskFull(f"cannot write the checkpoint {folder.parent}: {cause}", code) from None
            raise RunError(f"cannot write the checkpoint {folder.parent}: {_cause(error)}") from None
        # The files are hashed now, while they are still in this node's page cache.
        paths = list(folder.glob(f"__{dist.get_rank()}_*.distcp"))
        return dict(zip(paths, hash_files(paths), strict=True))


def stored_mtp_kinds(folder: Path) -> set[str]:
    """Returns what a checkpoint has of the multi-token prediction head, such as "weights" and "master"."""
    keys = (key.partition("/") for key in FileSystemReader(folder).read_metadata().state_dict_metadata)
    return {kind for kind, _, name in keys if name.startswith(MTP_PREFIX)}


def load_tensors(models: Sequence[SavedModel], folder: Path) -> None:
    """Loads this rank's shards of a checkpoint into the models and their optimizers, in place.

    Raises RunError if the checkpoint cannot be read.
    """
    try:
        # Megatron's own check expects a regular grid of shards; torch's, which still runs, does not.
        state = dist_checkpointing.load(_sharded_state(models), str(folder), validate_access_integrity=False)
    except CheckpointException as error:
        raise RunError(f"cannot read the checkpoint {folder.parent}: {_cause(error)}") from None
    for model in models:
        if model.optimizer:
            model.optimizer.set_updates(state[model.counter])


def _cause(error: CheckpointException) -> str:
    """Returns the message of the underlying error in the first failure that a `CheckpointException` lists."""
    cause, _ = next(iter(error.failures.values()))
    return str(cause.__context__ or cause)


def _sharded_state(models: Sequence[SavedModel]) -> dict[str, Any]:
    """Returns Megatron's sharded state dict for this rank's weights and any optimizer state.

    Its entries are views into the live tensors, so loading fills those in place.
    """
    shapes = {name: shape for model in models for name, shape in model.shapes.items()}
    param_slices: dict[Tensor, list[ParameterSlice]] = defaultdict(list)
    for param_slice in (each for model in models for each in model.param_slices):
        param_slices[param_slice.whole].append(param_slice)
    state: dict[str, Any] = {}

    def add(kind: str, param_slice: ParameterSlice, flat: Tensor, start: int, is_copy: bool) -> None:
        """Adds to the checkpoint's sharded state dict the part of a parameter slice that `flat` holds.

        `flat` has the weights or the optimizer state that `kind` names, for the flattened parameter from element
        `start`. `is_copy` marks values that another rank saves.
        """
        shape = matrix_shape(shapes[param_slice.name], param_slice.split is Split.EXPERT)
        for part in rectangles(param_slice, flat.detach(), start):
            state[f"{kind}/{param_slice.name}/{part.row}/{part.column}"] = ShardedTensor(
                key=f"{kind}/{param_slice.name}",
                data=part.data,
                dtype=part.data.dtype,
                local_shape=tuple(part.data.shape),
                global_shape=shape,
                global_offset=(part.row, part.column),
                axis_fragmentations=None,
                replica_id=int(is_copy),
            )

    for parameter, start, tensors in (each for model in models if model.optimizer for each in model.optimizer.shards()):
        for param_slice in param_slices[parameter]:
            for kind, flat in tensors.items():
                add(kind, param_slice, flat, start, is_copy=is_repeated(param_slice))
    for parameter, own in param_slices.items():
        for param_slice in own:
            add("weights", param_slice, parameter.view(-1), 0, is_copy=not is_first_copy(param_slice))
    return state
