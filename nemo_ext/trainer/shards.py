"""Puts the ranks' shards back together as Hugging Face tensors, one bounded bucket at a time."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from nemo_ext.core.errors import RunError
from nemo_ext.models.buckets import Bucket
from nemo_ext.models.table import ParameterSlice, Split


def gather_buckets(
    pieces: Sequence[ParameterSlice],
    buckets: Sequence[Bucket],
    device: torch.device,
    *,
    value_of: Callable[[ParameterSlice], Tensor] = lambda piece: piece.view,
) -> Iterator[tuple[Bucket, Tensor]]:
    """Every rank must iterate. The bytes are valid on rank 0 until the next bucket is asked for.

    One rank writes each element into a zeroed buffer, and the buffers are added as integers, which is exact.
    """
    owned = defaultdict(list)
    for whole in filter(is_first_copy, pieces):
        owned[whole.name].append(whole)
    _require_full_cover(owned, buckets, device)
    buffer = torch.empty(max(bucket.size for bucket in buckets), dtype=torch.uint8, device=device)
    for bucket in buckets:
        data = buffer[: bucket.size].zero_()
        for chunk, rows in bucket.views(data):
            for whole in owned[chunk.name]:
                if piece := whole.rows(chunk.start, chunk.stop):
                    first, *others = piece.region
                    rows[slice(first.start - chunk.start, first.stop - chunk.start), *others] = value_of(piece)
        dist.reduce(data.view(torch.int32), dst=0)
        yield bucket, data


def is_first_copy(piece: ParameterSlice) -> bool:
    """Whether this rank is the one to supply a piece that several may hold."""
    if piece.split is Split.EXPERT:
        return parallel_state.get_expert_data_parallel_rank() == 0
    return not is_repeated(piece) and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0


def is_repeated(piece: ParameterSlice) -> bool:
    """Whether an earlier rank of the same data-parallel replica holds it too."""
    return piece.is_tied_copy or (piece.split is Split.NONE and parallel_state.get_tensor_model_parallel_rank() > 0)


def _require_full_cover(
    owned: dict[str, list[ParameterSlice]], buckets: Sequence[Bucket], device: torch.device
) -> None:
    sizes = {chunk.name: math.prod(chunk.shape) for bucket in buckets for chunk in bucket.chunks}
    held = torch.tensor([sum(piece.view.numel() for piece in owned[name]) for name in sizes], device=device)
    dist.all_reduce(held)
    for (name, size), count in zip(sizes.items(), held.tolist(), strict=True):
        if count != size:
            raise RunError(f"the trainer's ranks hold {count} of the {size} elements of {name}")
