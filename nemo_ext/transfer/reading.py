"""Fills an engine rank's parameters from files, for the commands that start no trainer."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.transfer.blocks import Block
from nemo_ext.transfer.receiving import WeightDestination

_MOST_ELEMENTS = 2**27  # in one read, which bounds the host memory that loading takes


class BlockReader(Protocol):
    """The interface through which an inference engine's ranks read slices of a model's weights from disk.

    A reader is pickled and sent to every engine rank, so it holds paths and no open file.
    """

    def open(self) -> Callable[[Block], Tensor]:
        """Opens the weight files, and returns a function that reads the values of one slice of a tensor."""


@torch.no_grad()
def read_into(destination: WeightDestination, reader: BlockReader) -> None:
    """Reads from disk every weight slice that one inference engine rank needs, into the rank's parameters.

    It goes a module at a time, as a transfer from the trainer does, since vLLM keeps an unquantised copy of each
    unfinished module.
    """
    read, by_module = reader.open(), defaultdict(list)
    for number, needed in enumerate(destination.needed_blocks):
        by_module[needed.module].append((number, needed.block))
    for module, blocks in by_module.items():
        for number, block in blocks:
            for part in block.split(_MOST_ELEMENTS):
                destination.place(number)[part.within(block)].copy_(read(part))
        destination.finish(module)
