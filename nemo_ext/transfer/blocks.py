"""Parts of a model's tensors, which is how trainer and engines tell each other what they have and need.

Tensors have their Hugging Face names and shapes, but for experts, which are [experts, outputs, inputs] as in memory.
"""

import math
from dataclasses import dataclass

from nemo_ext.models.table import Shape


@dataclass(frozen=True, slots=True)
class Block:
    """A box within a tensor."""

    tensor: str
    starts: tuple[int, ...]
    shape: Shape

    @classmethod
    def whole(cls, tensor: str, shape: Shape) -> "Block":
        """All of a tensor."""
        return cls(tensor, (0,) * len(shape), tuple(shape))

    @property
    def elements(self) -> int:
        """How many it has."""
        return math.prod(self.shape)

    def overlap(self, other: "Block") -> "Block | None":
        """What it has in common with another block of the same tensor."""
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
        """Runs of rows that are no larger than this, unless a single row is."""
        rows = self.shape[0]
        step = max(1, most_elements // (self.elements // rows))
        parts = []
        for row in range(0, rows, step):
            starts = (self.starts[0] + row, *self.starts[1:])
            parts.append(Block(self.tensor, starts, (min(step, rows - row), *self.shape[1:])))
        return parts

    def within(self, outer: "Block") -> tuple[slice, ...]:
        """The index that picks this block out of the values of a larger one."""
        corners = zip(self.starts, outer.starts, self.shape, strict=True)
        return tuple(slice(start - first, start - first + size) for start, first, size in corners)


@dataclass(frozen=True, slots=True)
class NeededBlock:
    """A block that an engine's rank needs. The blocks of one of its modules are always sent together."""

    block: Block
    module: str


type Held = dict[Block, bool]  # what a trainer rank can supply, and whether training changes each block
