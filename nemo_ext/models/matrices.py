"""How tensors are stored in a checkpoint: each as one matrix, under its Hugging Face name.

No layout shows in these coordinates, so any layout can load any other's. The distributed optimizer holds a flat
range of each parameter, and that is at most three rectangles of its matrix. Each rank reads and writes just those.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from nemo_ext.models.table import Piece, Shape, Split


@dataclass(frozen=True)
class Rectangle:
    """A block of a stored matrix, with the row and column at which it starts."""

    row: int
    column: int
    data: Tensor


def matrix_shape(shape: Shape, is_expert: bool) -> tuple[int, int]:
    """Experts are stacked as Megatron holds them, outputs by inputs."""
    return (shape[0] * shape[2], shape[1]) if is_expert else (shape[0], math.prod(shape[1:]))


def rectangles(piece: Piece, flat: Tensor, start: int) -> Iterator[Rectangle]:
    """The parts of `flat`, which mirrors its parameter's elements from `start` on, that fall in this piece."""
    first = int(piece.view.storage_offset()) - int(piece.whole.storage_offset())
    if piece.split is Split.EXPERT:
        width, top, left = piece.view.shape[1], piece.region[0].start * piece.view.shape[2], 0
    else:
        width, top = piece.view[0].numel(), piece.region[0].start
        left = piece.region[1].start if piece.split is Split.INPUTS else 0
    position, end = max(start, first), min(start + len(flat), first + piece.view.numel())
    while position < end:
        row, column = divmod(position - first, width)
        whole_rows = 0 if column else (end - position) // width
        size = whole_rows * width or min(width - column, end - position)
        data = flat[position - start : position - start + size]
        yield Rectangle(top + row, left + column, data.view(max(whole_rows, 1), -1))
        position += size
