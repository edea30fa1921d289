"""A pipeline stage: the part of the model that one trainer rank holds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.table import ParameterSlice, WeightMapping


@dataclass(frozen=True)
class Stage:
    """The part of the model that one trainer rank holds, as a list of chunks of consecutive layers.

    There is one chunk, or with virtual pipeline stages several, in the model's order.
    """

    chunks: list[VisionLanguageModel]

    def parameters(self) -> Iterator[nn.Parameter]:
        """Yields the parameters of all of the stage's model chunks."""
        for chunk in self.chunks:
            yield from chunk.parameters()

    def param_slices(
        self, table: Sequence[WeightMapping], value_of: Callable[[Tensor], Tensor] = lambda same: same
    ) -> list[ParameterSlice]:
        """Returns the stage's parameters as slices, each with the region of a Hugging Face tensor that it matches.

        `VisionLanguageModel.param_slices` describes the arguments.
        """
        return [param_slice for chunk in self.chunks for param_slice in chunk.param_slices(table, value_of)]

    def to(self, device: torch.device | str) -> Self:
        """Moves all of the stage's model chunks to a device in place, and returns the stage."""
        for chunk in self.chunks:
            chunk.to(device)
        return self
