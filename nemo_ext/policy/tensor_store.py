"""Saves and loads weights and optimizer state in Megatron's distributed format. Nothing is gathered."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor
from torch.distributed.checkpoint import CheckpointException

from nemo_ext.checkpoints.matrices import matrix_shape, rectangles
from nemo_ext.errors import RunError
from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.table import Piece, Split
from nemo_ext.policy.optimizer import Optimizer
from nemo_ext.policy.shards import is_first_copy


def save_tensors(model: VisionLanguageModel, optimizer: Optimizer, pretrained: Pretrained, folder: Path) -> None:
    state = _sharded_state(model, optimizer, pretrained) | {"updates": optimizer.updates}
    try:
        # Megatron's own check expects a regular grid of shards; torch's, which still runs, does not.
        dist_checkpointing.save(state, str(folder), validate_access_integrity=False)
    except CheckpointException as error:
        raise RunError(f"cannot write the checkpoint {folder.parent}: {_cause(error)}") from None


def load_tensors(model: VisionLanguageModel, optimizer: Optimizer | None, pretrained: Pretrained, folder: Path) -> None:
    """Without an optimizer, the weights alone."""
    try:
        state = dist_checkpointing.load(
            _sharded_state(model, optimizer, pretrained), str(folder), validate_access_integrity=False
        )
    except CheckpointException as error:
        raise RunError(f"cannot read the checkpoint {folder.parent}: {_cause(error)}") from None
    if optimizer:
        optimizer.set_updates(state["updates"])


def _cause(error: CheckpointException) -> str:
    cause, _ = next(iter(error.failures.values()))
    return str(cause.__context__ or cause)


def _sharded_state(model: VisionLanguageModel, optimizer: Optimizer | None, pretrained: Pretrained) -> dict[str, Any]:
    """Views into the live tensors, so loading fills them in place."""
    parameters = dict(model.named_parameters())
    pieces: dict[Tensor, list[Piece]] = defaultdict(list)
    for piece in model.pieces(pretrained.table):
        pieces[parameters[piece.parameter]].append(piece)
    state: dict[str, Any] = {}

    def add(kind: str, piece: Piece, flat: Tensor, start: int, is_copy: bool) -> None:
        shape = matrix_shape(pretrained.tensor_shapes[piece.name], piece.split is Split.EXPERT)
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
                add(kind, piece, flat, start, is_copy=piece.split is Split.NONE and model.place.tensor_rank > 0)
    for parameter, own in pieces.items():
        for piece in own:
            add("weights", piece, parameter.view(-1), 0, is_copy=not is_first_copy(piece))
    return state
