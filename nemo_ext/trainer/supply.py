"""A rank's parameters, as the blocks that a refit sends."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_ext.models.table import ParameterSlice, Split
from nemo_ext.transfer.blocks import Block, HeldBlocks


class RankSupply:
    """All of the rank's experts in one tensor of a layer are a single block."""

    def __init__(
        self,
        pieces: Sequence[ParameterSlice],
        changes: Callable[[ParameterSlice], bool],
        matrix_of: Callable[[ParameterSlice], Tensor],
    ) -> None:
        """`matrix_of` gives a piece's present values, an expert's as [outputs, inputs]."""
        self._matrix_of = matrix_of
        self._pieces: dict[Block, list[ParameterSlice]] = {}
        experts = defaultdict(list)
        for piece in pieces:
            if piece.split is Split.EXPERT:
                experts[piece.name].append(piece)
            else:
                starts = tuple(each.start for each in piece.region)
                self._pieces[Block(piece.name, starts, tuple(piece.view.shape))] = [piece]
        for name, own in experts.items():
            own.sort(key=lambda piece: piece.region[0].start)
            _, inputs, outputs = own[0].view.shape
            self._pieces[Block(name, (own[0].region[0].start, 0, 0), (len(own), outputs, inputs))] = own
        self.held: HeldBlocks = {block: changes(own[0]) for block, own in self._pieces.items()}

    def write(self, block: Block, held: Block, out: Tensor) -> None:
        """As `WeightSource.write`."""
        pieces, index = self._pieces[held], block.within(held)
        if pieces[0].split is Split.EXPERT:
            torch.stack([self._matrix_of(piece)[index[1:]] for piece in pieces[index[0]]], out=out)
        else:
            out.copy_(self._matrix_of(pieces[0])[index])
