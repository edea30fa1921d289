"""Describes slices of a model's tensors, so that trainer and engine ranks can say which weights they hold and need.

Tensors have their Hugging Face names and shapes. Expert weights are the exception: they are [experts, outputs, inputs],
as in memory.
"""

import math
from dataclasses import dataclass

from nemo_ext.models.table import Shape


@dataclass(frozen=True, slots=True)
class Block:
    """A rectangular slice of a named weight tensor. It gives the slice's position and shape, and holds no values."""

    tensor: str  # the tensor's name
    starts: tuple[int, ...]  # the slice's first index in each dimension
    shape: Shape  # the slice's size in each dimension

    @classmethod
    def whole(cls, tensor: str, shape: Shape) -> "Block":
        """Returns the block (a rectangular slice of a weight tensor) that covers the whole tensor."""
        return cls(tensor, (0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        """The number of elements in this slice of a weight tensor."""
        return math.prod(self.shape)

    def overlap(self, other: "Block") -> "Block | None":
        """Returns the intersection of this slice of a tensor with another, or None if they do not overlap."""
        starts, shape = [], []
        for start, size, other_start, other_size in zip(
            self.starts, self.shape, other.starts, other.shape, strict=True
        ):
            first, end = max(start, other_start), min(start + size, other_start + other_size)
            if first >= end:
                return None
            starts.append(first)
            shape.append(end - first)
        return Block(self.tensor, tuple(starts), tuple(shape))

    def split(self, most_elements: int) -> list["Block"]:
        """Splits this slice of a tensor along its first dimension into slices of at most `most_elements` elements.

        A row is never split, so a single row that exceeds the limit becomes a slice by itself.
        """
        rows = self.shape[0]
        step = max(1, most_elements // (self.elements // rows))
        parts = []
        for row in range(0, rows, step):
            starts = (self.starts[0] + row, *self.starts[1:])
            parts.append(Block(self.tensor, starts, (min(step, rows - row), *self.shape[1:])))
        return parts

    def within(self, outer: "Block") -> tuple[slice, ...]:
        """Returns the index that selects this slice of a weight from a tensor holding the enclosing slice `outer`."""
        corners = zip(self.starts, outer.starts, self.shape, strict=True)
        return tuple(slice(start - first, start - first + size) for start, first, size in corners)


@dataclass(frozen=True, slots=True)
class NeededBlock:
    """A slice of a weight tensor that one rank of an inference engine needs, and the module that it belongs to.

    A weight transfer from the trainer sends either all of a module's slices or none of them.
    """

    block: Block
    module: str  # the name of the engine's module that the block is loaded into


# The blocks that one trainer rank holds, each with whether training changes it.
type HeldBlocks = dict[Block, bool]
