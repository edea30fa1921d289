"""Presents a trainer rank's parameters as the tensor slices (blocks) that a refit sends to the inference engines."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_ext.models.table import ParameterSlice, Split
from nemo_ext.transfer.blocks import Block, HeldBlocks


class RankWeightSource:
    """One trainer rank's weights, as the `WeightSource` from which they are sent to the inference engines.

    `held` lists the rank's slices of the weight tensors, called blocks. All of the rank's experts in one tensor of a
    layer form a single block.
    """

    def __init__(
        self,
        param_slices: Sequence[ParameterSlice],
        changes: Callable[[ParameterSlice], bool],
        matrix_of: Callable[[ParameterSlice], Tensor],
    ) -> None:
        """Groups a trainer rank's parameter slices into the tensor slices (blocks) that it can send to the engines.

        `changes` says whether training changes a slice. `matrix_of` returns a slice's current values, with an expert's
        as [outputs, inputs].
        """
        self._matrix_of = matrix_of
        self._param_slices: dict[Block, list[ParameterSlice]] = {}
        experts = defaultdict(list)
        for param_slice in param_slices:
            if param_slice.split is Split.EXPERT:
                experts[param_slice.name].append(param_slice)
            else:
                starts = tuple(each.start for each in param_slice.region)
                self._param_slices[Block(param_slice.name, starts, tuple(param_slice.view.shape))] = [param_slice]
        for name, own in experts.items():
            own.sort(key=lambda param_slice: param_slice.region[0].start)
            _, inputs, outputs = own[0].view.shape
            self._param_slices[Block(name, (own[0].region[0].start, 0, 0), (len(own), outputs, inputs))] = own
        self.held: HeldBlocks = {block: changes(own[0]) for block, own in self._param_slices.items()}

    def write(self, block: Block, held: Block, out: Tensor) -> None:
        """Fills `out` with the current values of the tensor slice `block`, a part of this rank's slice `held`."""
        param_slices, index = self._param_slices[held], block.within(held)
        if param_slices[0].split is Split.EXPERT:
            torch.stack([self._matrix_of(param_slice)[index[1:]] for param_slice in param_slices[index[0]]], out=out)
        else:
            out.copy_(self._matrix_of(param_slices[0])[index])
