"""Maps a rank's parameters to the format of a training checkpoint: one 2-D matrix for each Hugging Face tensor.

The format does not depend on the parallel layout, so a checkpoint saved in one layout loads in any other. Megatron's
distributed optimizer gives each rank a flat range of each parameter. Such a range is at most three rectangles of a
matrix, and each rank reads and writes only its own rectangles.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from nemo_ext.models.table import ParameterSlice, Shape, Split


@dataclass(frozen=True)
class Rectangle:
    """A rectangular block of a checkpoint's matrix, with the row and column at which it starts."""

    row: int
    column: int
    data: Tensor


def matrix_shape(shape: Shape, is_expert: bool) -> tuple[int, int]:
    """Returns the 2-D shape in which a tensor is stored in a training checkpoint.

    A stacked expert tensor becomes [experts * outputs, inputs], since Megatron holds each expert as [outputs, inputs].
    Any other tensor keeps its first dimension and has the rest flattened.
    """
    return (shape[0] * shape[2], shape[1]) if is_expert else (shape[0], math.prod(shape[1:]))


def rectangles(param_slice: ParameterSlice, flat: Tensor, start: int) -> Iterator[Rectangle]:
    """Yields the blocks of a checkpoint's matrix where a flat range of a parameter overlaps `param_slice`.

    `flat` has one value, such as an optimizer moment, for each element of the flattened parameter from index `start`
    on. The blocks are views of `flat`. There are at most three: a partial row, whole rows, and another partial row.
    """
    first = int(param_slice.view.storage_offset()) - int(param_slice.whole.storage_offset())
    if param_slice.split is Split.EXPERT:
        width, top, left = param_slice.view.shape[1], param_slice.region[0].start * param_slice.view.shape[2], 0
    else:
        width, top = param_slice.view[0].numel(), param_slice.region[0].start
        left = param_slice.region[1].start if param_slice.split is Split.INPUTS else 0
    position, end = max(start, first), min(start + len(flat), first + param_slice.view.numel())
    while position < end:
        row, column = divmod(position - first, width)
        whole_rows = 0 if column else (end - position) // width
        size = whole_rows * width or min(width - column, end - position)
        data = flat[position - start : position - start + size]
        yield Rectangle(top + row, left + column, data.view(max(whole_rows, 1), -1))
        position += size
