"""Packs a model's tensors into buckets: flat byte buffers of bounded size.

Buckets let a whole model be copied or written without holding all of it in memory. The tensors have their Hugging Face
names and shapes, with each layer's experts stacked as [experts, inputs, outputs].
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.models.table import Shape

_ALIGNMENT = 16  # in bytes, so that any chunk or bucket can be viewed as a wider dtype


@dataclass(frozen=True)
class Chunk:
    """A range of consecutive rows of one weight tensor, and its offset in a bucket (a flat byte buffer).

    In a tensor that stacks a layer's experts, one row is one expert.
    """

    name: str  # the tensor's Hugging Face name
    shape: Shape  # the shape of the whole tensor
    start: int  # the first row
    stop: int  # one past the last row
    offset: int  # where the rows begin in the bucket, in bytes
    dtype: torch.dtype


@dataclass(frozen=True)
class Bucket:
    """The layout of one flat byte buffer: which rows of which tensors it holds, and where. It has no data itself."""

    chunks: tuple[Chunk, ...]
    size: int  # in bytes

    def views(self, data: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """Yields each range of tensor rows in this bucket, with a view of it in the flat uint8 buffer `data`."""
        for chunk in self.chunks:
            shape = (chunk.stop - chunk.start, *chunk.shape[1:])
            end = chunk.offset + math.prod(shape) * chunk.dtype.itemsize
            yield chunk, data[chunk.offset : end].view(chunk.dtype).view(shape)


def plan_buckets(
    shapes: dict[str, Shape], dtype: torch.dtype, limit: int, fp32_tensors: Collection[str] = ()
) -> list[Bucket]:
    """Divides a model's tensors, in order, into buckets: layouts of flat byte buffers of at most `limit` bytes.

    Tensors are stored in `dtype`, except those named in `fp32_tensors`. A tensor may be split by rows over several
    buckets. A bucket exceeds the limit only if a single row does.
    """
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
    """Yields each bucket (the layout of a flat byte buffer) with a new CPU buffer that holds its weights.

    `rows_of` returns the values of one range of a tensor's rows. Use this when a single process can read all the
    weights.
    """
    for bucket in buckets:
        data = torch.zeros(bucket.size, dtype=torch.uint8)
        for chunk, rows in bucket.views(data):
            rows.copy_(rows_of(chunk))
        yield bucket, data
