"""Saves and loads weights and optimizer state in Megatron's distributed format. Nothing is gathered."""

import math
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from nemo_ext.compat.megatron_saving import save_with_group
from nemo_ext.core.errors import RunError
from nemo_ext.models.matrices import matrix_shape, rectangles
from nemo_ext.models.table import ParameterSlice, Split, WeightMapping, tensor_shapes
from nemo_ext.system.hashing import hash_files
from nemo_ext.system.threads import WorkerThread
from nemo_ext.trainer.host_memory import finish_copies, host_bytes
from nemo_ext.trainer.optimizer import Optimizer
from nemo_ext.trainer.shards import is_first_copy, is_repeated
from nemo_ext.trainer.stage import Stage

_ALIGNMENT = 16  # bytes


class TensorWriter:
    """Writes a rank's share of checkpoints, one at a time, in a thread with a process group of its own."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        """Every rank must make it at the same time."""
        self._device, self._thread = device, WorkerThread()
        self._group = dist.new_group(backend="gloo", timeout=timeout)
        self._snapshot: Tensor | None = None

    def start(
        self, stage: Stage, optimizer: Optimizer, table: Sequence[WeightMapping], folder: Path, copies: bool
    ) -> Future[dict[Path, str]]:
        """The future gives the hashes of this rank's files, or a RunError.

        With `copies`, all that is on the device is free to change at once. Offloaded state is written from where it is.
        """
        tensors = [each for each in _sharded_state(stage, optimizer, table).values() if not each.replica_id]
        if copies:
            tensors = self._copied(tensors)
        return self._thread.submit(partial(self._write, tensors, optimizer.updates, folder))

    def _copied(self, tensors: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        on_the_device = [each for each in tensors if each.data.device.type == self._device.type]
        sizes = [math.ceil(each.data.nbytes / _ALIGNMENT) * _ALIGNMENT for each in on_the_device]
        if self._snapshot is None:
            self._snapshot = host_bytes(sum(sizes), self._device)
        copies = []
        for tensor, room in zip(on_the_device, self._snapshot.split(sizes), strict=True):
            copy = room[: tensor.data.nbytes].view(tensor.dtype).view(tensor.local_shape)
            copies.append(replace(tensor, data=copy.copy_(tensor.data, non_blocking=True)))
        finish_copies(self._device)
        return copies + [each for each in tensors if each.data.device.type != self._device.type]

    def _write(self, tensors: Sequence[ShardedTensor], updates: int, folder: Path) -> dict[Path, str]:
        try:
            save_with_group(tensors, {"updates": updates}, folder, self._group)
        except CheckpointException as error:
            raise RunError(f"cannot write the checkpoint {folder.parent}: {_cause(error)}") from None
        paths = list(folder.glob(f"__{dist.get_rank()}_*.distcp"))  # while they are still in this node's memory
        return dict(zip(paths, hash_files(paths), strict=True))


def load_tensors(stage: Stage, optimizer: Optimizer | None, table: Sequence[WeightMapping], folder: Path) -> None:
    """Without an optimizer, the weights alone."""
    try:
        # Megatron's own check expects a regular grid of shards; torch's, which still runs, does not.
        state = dist_checkpointing.load(
            _sharded_state(stage, optimizer, table), str(folder), validate_access_integrity=False
        )
    except CheckpointException as error:
        raise RunError(f"cannot read the checkpoint {folder.parent}: {_cause(error)}") from None
    if optimizer:
        optimizer.set_updates(state["updates"])


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause.__context__ or cause)


def _sharded_state(stage: Stage, optimizer: Optimizer | None, table: Sequence[WeightMapping]) -> dict[str, Any]:
    """Views into the live tensors, so loading fills them in place."""
    shapes = tensor_shapes(table)
    pieces: dict[Tensor, list[ParameterSlice]] = defaultdict(list)
    for piece in stage.pieces(table):
        pieces[piece.whole].append(piece)
    state: dict[str, Any] = {}

    def add(kind: str, piece: ParameterSlice, flat: Tensor, start: int, is_copy: bool) -> None:
        shape = matrix_shape(shapes[piece.name], piece.split is Split.EXPERT)
        for part in rectangles(piece, flat.detach(), start):
            state[f"{kind}/{piece.name}/{part.row}/{part.column}"] = ShardedTensor(
                key=f"{kind}/{piece.name}",
                data=part.data,
                dtype=part.data.dtype,
                local_shape=tuple(part.data.shape),
                global_shape=shape,
                global_offset=(part.row, part.column),
                axis_fragmentations=None,
                replica_id=int(is_copy),
            )

    for parameter, start, tensors in optimizer.shards() if optimizer else ():
        for piece in pieces[parameter]:
            for kind, flat in tensors.items():
                add(kind, piece, flat, start, is_copy=is_repeated(piece))
    for parameter, own in pieces.items():
        for piece in own:
            add("weights", piece, parameter.view(-1), 0, is_copy=not is_first_copy(piece))
    return state
