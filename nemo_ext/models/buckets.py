"""Cuts a model's tensors, in the weight table's layout, into flat buckets of bounded size."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.models.table import Shape

_ALIGNMENT = 16  # bytes, so that any chunk or bucket can be viewed as wider integers


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of one tensor. A row of a fused expert tensor is one expert."""

    name: str
    shape: Shape  # of the whole tensor
    start: int
    stop: int
    offset: int  # bytes into the bucket
    dtype: torch.dtype


@dataclass(frozen=True)
class Bucket:
    """Where some tensors' rows lie in one flat buffer of `size` bytes. It holds no data."""

    chunks: tuple[Chunk, ...]
    size: int

    def views(self, data: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """Each chunk's rows, within the bucket's bytes."""
        for chunk in self.chunks:
            shape = (chunk.stop - chunk.start, *chunk.shape[1:])
            end = chunk.offset + math.prod(shape) * chunk.dtype.itemsize
            yield chunk, data[chunk.offset : end].view(chunk.dtype).view(shape)


def plan_buckets(
    shapes: dict[str, Shape], dtype: torch.dtype, limit: int, fp32_tensors: Collection[str] = ()
) -> list[Bucket]:
    """The buckets of tensors in `dtype`, but for `fp32_tensors`. One exceeds the limit only where a single row does."""
    limit -= limit % _ALIGNMENT
    buckets: list[Bucket] = []
    chunks: list[Chunk] = []
    used = 0
    for name, shape in shapes.items():
        own_dtype = torch.float32 if name in fp32_tensors else dtype
        row_bytes = math.prod(shape[1:]) * own_dtype.itemsize
        start = 0
        while start < shape[0]:
            if chunks and used + row_bytes > limit:
                buckets.append(Bucket(tuple(chunks), used))
                chunks, used = [], 0
            stop = min(shape[0], start + max(1, (limit - used) // row_bytes))
            chunks.append(Chunk(name, shape, start, stop, used, own_dtype))
            used += math.ceil((stop - start) * row_bytes / _ALIGNMENT) * _ALIGNMENT
            start = stop
    return [*buckets, Bucket(tuple(chunks), used)]


def fill_buckets(buckets: Iterable[Bucket], rows_of: Callable[[Chunk], Tensor]) -> Iterator[tuple[Bucket, Tensor]]:
    """For weights that one process can read."""
    for bucket in buckets:
        data = torch.zeros(bucket.size, dtype=torch.uint8)
        for chunk, rows in bucket.views(data):
            rows.copy_(rows_of(chunk))
        yield bucket, data
