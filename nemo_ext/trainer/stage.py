"""All of the model that one rank holds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn

from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.table import ParameterSlice, WeightMapping


@dataclass(frozen=True)
class Stage:
    """A run of layers, or with virtual stages several, in the model's order."""

    chunks: list[VisionLanguageModel]

    def parameters(self) -> Iterator[nn.Parameter]:
        """Those of all its chunks."""
        for chunk in self.chunks:
            yield from chunk.parameters()

    def pieces(
        self, table: Sequence[WeightMapping], value_of: Callable[[Tensor], Tensor] = lambda same: same
    ) -> list[ParameterSlice]:
        """As `VisionLanguageModel.pieces`."""
        return [piece for chunk in self.chunks for piece in chunk.pieces(table, value_of)]

    def to(self, device: torch.device | str) -> Self:
        """Moves it in place."""
        for chunk in self.chunks:
            chunk.to(device)
        return self
