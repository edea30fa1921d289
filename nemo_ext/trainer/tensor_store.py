"""Saves and loads weights and optimizer state in Megatron's distributed format. Nothing is gathered."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from nemo_ext.errors import RunError
from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.matrices import matrix_shape, rectangles
from nemo_ext.models.table import Piece, Row, Split, tensor_shapes
from nemo_ext.trainer.optimizer import Optimizer
from nemo_ext.trainer.shards import is_first_copy, is_repeated


def save_tensors(model: VisionLanguageModel, optimizer: Optimizer, table: Sequence[Row], folder: Path) -> None:
    """Every rank must call it. Raises RunError if the checkpoint cannot be written."""
    state = _sharded_state(model, optimizer, table) | {"updates": optimizer.updates}
    try:
        # Megatron's own check expects a regular grid of shards; torch's, which still runs, does not.
        dist_checkpointing.save(state, str(folder), validate_access_integrity=False)
    except CheckpointException as error:
        raise RunError(f"cannot write the checkpoint {folder.parent}: {_cause(error)}") from None


def load_tensors(model: VisionLanguageModel, optimizer: Optimizer | None, table: Sequence[Row], folder: Path) -> None:
    """Without an optimizer, the weights alone."""
    try:
        state = dist_checkpointing.load(
            _sharded_state(model, optimizer, table), str(folder), validate_access_integrity=False
        )
    except CheckpointException as error:
        raise RunError(f"cannot read the checkpoint {folder.parent}: {_cause(error)}") from None
    if optimizer:
        optimizer.set_updates(state["updates"])


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause.__context__ or cause)


def _sharded_state(model: VisionLanguageModel, optimizer: Optimizer | None, table: Sequence[Row]) -> dict[str, Any]:
    """Views into the live tensors, so loading fills them in place."""
    parameters, shapes = dict(model.named_parameters()), tensor_shapes(table, model.family.shape.layers)
    pieces: dict[Tensor, list[Piece]] = defaultdict(list)
    for piece in model.pieces(table):
        pieces[parameters[piece.parameter]].append(piece)
    state: dict[str, Any] = {}

    def add(kind: str, piece: Piece, flat: Tensor, start: int, is_copy: bool) -> None:
        shape = matrix_shape(shapes[piece.name], piece.split is Split.EXPERT)
        for part in rectangles(piece, parameters[piece.parameter], flat.detach(), start):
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
