"""Gathers the trainer ranks' shards of the weights into whole Hugging Face tensors on rank 0.

It works on one bucket of limited size at a time, so that no rank needs memory for the whole model.
"""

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
    param_slices: Sequence[ParameterSlice],
    buckets: Sequence[Bucket],
    device: torch.device,
    *,
    value_of: Callable[[ParameterSlice], Tensor] = lambda param_slice: param_slice.view,
) -> Iterator[tuple[Bucket, Tensor]]:
    """Gathers the weights from all ranks to rank 0, and yields each bucket (a group of tensor rows) with its bytes.

    Every rank must iterate to the end. The bytes are valid only on rank 0, and only until the next bucket is requested.
    `param_slices` are this rank's parameter slices, and `value_of` gives the values to gather for each.

    Exactly one rank writes each element into its zeroed buffer. The buffers are then added as integers, which is exact.
    """
    owned = defaultdict(list)
    for whole in filter(is_first_copy, param_slices):
        owned[whole.name].append(whole)
    _require_full_cover(owned, buckets, device)
    buffer = torch.empty(max(bucket.size for bucket in buckets), dtype=torch.uint8, device=device)
    for bucket in buckets:
        data = buffer[: bucket.size].zero_()
        for chunk, rows in bucket.views(data):
            for whole in owned[chunk.name]:
                if param_slice := whole.rows(chunk.start, chunk.stop):
                    first, *others = param_slice.region
                    rows[slice(first.start - chunk.start, first.stop - chunk.start), *others] = value_of(param_slice)
        dist.reduce(data.view(torch.int32), dst=0)
        yield bucket, data


def is_first_copy(param_slice: ParameterSlice) -> bool:
    """Returns whether this rank is the first of all the ranks that hold a parameter slice.

    Only that rank saves or exports the slice.
    """
    if param_slice.split is Split.EXPERT:
        return parallel_state.get_expert_data_parallel_rank() == 0
    return not is_repeated(param_slice) and parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0


def is_repeated(param_slice: ParameterSlice) -> bool:
    """Returns whether a parameter slice duplicates one that is held elsewhere in the same data-parallel replica.

    That is so for a tied LM head, and for an unsharded parameter on any tensor-parallel rank but the first.
    """
    return param_slice.is_tied_copy or (
        param_slice.split is Split.NONE and parallel_state.get_tensor_model_parallel_rank() > 0
    )


def _require_full_cover(
    owned: dict[str, list[ParameterSlice]], buckets: Sequence[Bucket], device: torch.device
) -> None:
    """Raises RunError unless all ranks' slices of each tensor add up to exactly the tensor's number of elements."""
    sizes = {chunk.name: math.prod(chunk.shape) for bucket in buckets for chunk in bucket.chunks}
    held = torch.tensor([sum(param_slice.view.numel() for param_slice in owned[name]) for name in sizes], device=device)
    dist.all_reduce(held)
    for (name, size), count in zip(sizes.items(), held.tolist(), strict=True):
        if count != size:
            raise RunError(f"the trainer's ranks hold {count} of the {size} elements of {name}")
