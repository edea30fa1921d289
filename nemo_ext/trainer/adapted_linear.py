"""Adds LoRA's low-rank term to a linear layer's output, through a forward hook.

The term is computed apart from the layer's own product, so no weight is copied, and added with a rounding that keeps
even a small one. Megatron's and Transformer Engine's modules run unchanged, and autograd finds the gradients.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
)
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from nemo_ext.models.dither import dithered_sum
from nemo_ext.models.layers import rms_norm
from nemo_ext.models.table import ParameterSlice, Split

_GROUPED_WIDTH = 8  # a grouped matrix product needs rows of a multiple of 16 bytes


class Adapter(nn.Module):
    """The two factors of one matrix's change, B A. They are whole on every tensor-parallel rank."""

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.A, self.B = nn.Parameter(a), nn.Parameter(b)


class AdaptedLinear:
    """The hook on one module. The module has one weight, or in Transformer Engine's grouped kind one for each expert.

    `adapters` has the adapter of each piece. The pieces are in the order of the module's rows, or of its experts.
    """

    def __init__(
        self,
        module: Any,
        pieces: Sequence[ParameterSlice],
        adapters: Sequence[Adapter],
        scale: float,
        tensor_group: Any,
        is_on: Callable[[], bool],
    ) -> None:
        self._pieces, self._scale, self._group, self._is_on = pieces, scale, tensor_group, is_on
        self._adapters = list(dict.fromkeys(adapters))
        self._factors = [factor for adapter in self._adapters for factor in (adapter.A, adapter.B)]
        if pieces[0].split is not Split.EXPERT:
            self._rows = self._rows_of_the_module(adapters)
        module.register_forward_hook(self._add_the_term)

    def _rows_of_the_module(self, adapters: Sequence[Adapter]) -> Tensor:
        """For each of the module's rows, its place among the rows of all the adapters' B, one after another."""
        rows: list[int] = []
        for piece, adapter in zip(self._pieces, adapters, strict=True):
            first = sum(len(earlier.B) for earlier in self._adapters[: self._adapters.index(adapter)])
            rows += range(first + piece.region[0].start, first + piece.region[0].stop)
        return torch.tensor(rows, device=adapters[0].B.device)

    def _add_the_term(self, module: Any, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
        if not self._is_on():
            return None
        ensure_params_ready(self._factors)
        (inputs, *tokens_by_expert), (product, *rest) = arguments, outputs
        if self._pieces[0].split is not Split.EXPERT:
            term = self._dense_term(module, inputs)
        elif len(self._adapters) == 1:
            term = F.linear(F.linear(inputs, self._adapters[0].A), self._adapters[0].B)
        else:
            term = self._grouped_term(inputs, tokens_by_expert[0])
        return dithered_sum(product, term, self._scale), *rest

    def _dense_term(self, module: Any, inputs: Tensor) -> Tensor:
        """The term of a fused module, such as q, k and v, in two products for all of its adapters."""
        if (norm := getattr(module, "layer_norm_weight", None)) is not None:  # fused by Transformer Engine
            inputs = rms_norm(inputs, norm, module.eps, module.zero_centered_gamma)
        a = torch.cat([adapter.A for adapter in self._adapters])[:, self._pieces[0].region[1]]
        b = torch.block_diag(*(adapter.B for adapter in self._adapters)).index_select(0, self._rows)
        # Under sequence parallelism the ranks exchange the narrow product, as the module does its input or output.
        narrow = F.linear(inputs, a)
        if self._pieces[0].split is Split.INPUTS:
            narrow = reduce_scatter_to_sequence_parallel_region(narrow, group=self._group)
        else:
            narrow = gather_from_sequence_parallel_region(narrow, group=self._group)
        return F.linear(narrow, b)

    def _grouped_term(self, inputs: Tensor, tokens_by_expert: Sequence[int] | Tensor) -> Tensor:
        """The term of all the rank's experts in two grouped products. The inputs are sorted by expert."""
        a, b = torch.stack([each.A for each in self._adapters]), torch.stack([each.B for each in self._adapters])
        if not len(inputs):  # the kernel takes no empty batch, and each factor still needs its gradient of zero
            return F.linear(F.linear(inputs, a[0]), b[0])
        if padding := -a.shape[1] % _GROUPED_WIDTH:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        ends = torch.as_tensor(tokens_by_expert).cumsum(0).to(inputs.device, torch.int32)
        return F.grouped_mm(F.grouped_mm(inputs, a.mT, offs=ends), b.mT, offs=ends)
