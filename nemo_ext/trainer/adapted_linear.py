"""Adds LoRA's low-rank term to a linear layer's output, through a forward hook.

The term is computed separately from the layer's own product, so no weight is copied. It is added with stochastic
rounding, so that even a small term survives in bf16. Megatron's and Transformer Engine's modules run unchanged, and
autograd computes the gradients.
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
    """The LoRA factors A and B of one weight matrix, whose update is B @ A.

    Every tensor-parallel rank holds both factors whole. For a module that holds all of a rank's experts, each factor
    stacks those of the experts, so that the number of kernels does not grow with the number of experts.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        super().__init__()
        self.A, self.B = nn.Parameter(a), nn.Parameter(b)


class AdaptedLinear:
    """A forward hook that adds the LoRA term to the output of one linear module. Constructing it registers the hook.

    The module has one weight, or one for each expert if it is Transformer Engine's grouped linear. `param_slices` are
    the slices of its weights, in the order of its rows or experts, and `adapters` has the adapter of each slice. The
    hook does nothing while `is_on` returns False.
    """

    def __init__(
        self,
        module: Any,
        param_slices: Sequence[ParameterSlice],
        adapters: Sequence[Adapter],
        scale: float,
        tensor_group: Any,
        is_on: Callable[[], bool],
    ) -> None:
        self._param_slices, self._scale, self._group, self._is_on = param_slices, scale, tensor_group, is_on
        self._adapters = list(dict.fromkeys(adapters))
        self._factors: list[Tensor] = [factor for adapter in self._adapters for factor in (adapter.A, adapter.B)]
        if param_slices[0].split is not Split.EXPERT:
            self._rows = self._row_indices(adapters)
        module.register_forward_hook(self._add_lora_term)

    def _row_indices(self, adapters: Sequence[Adapter]) -> Tensor | None:
        """Returns, for each output row of the module, its index among the stacked rows of all the adapters' B.

        Returns None if the module has all those rows, in that order.
        """
        rows: list[int] = []
        for param_slice, adapter in zip(self._param_slices, adapters, strict=True):
            first = sum(len(earlier.B) for earlier in self._adapters[: self._adapters.index(adapter)])
            rows += range(first + param_slice.region[0].start, first + param_slice.region[0].stop)
        if rows == list(range(sum(len(adapter.B) for adapter in self._adapters))):
            return None
        return torch.tensor(rows, device=adapters[0].B.device)

    def _add_lora_term(self, module: Any, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
        """Returns the module's outputs with the scaled LoRA term added, or None to leave them if LoRA is off."""
        if not self._is_on():
            return None
        ensure_params_ready(self._factors)
        (inputs, *tokens_by_expert), (product, *rest) = arguments, outputs
        if self._param_slices[0].split is not Split.EXPERT:
            term = self._dense_term(module, inputs)
        elif not tokens_by_expert:
            term = F.linear(F.linear(inputs, self._adapters[0].A), self._adapters[0].B)
        else:
            term = self._grouped_term(inputs, tokens_by_expert[0])
        return dithered_sum(product, term, self._scale), *rest

    def _dense_term(self, module: Any, inputs: Tensor) -> Tensor:
        """Computes the unscaled LoRA term of a module that is not an expert.

        A fused module, such as q, k and v, has several adapters. Two matrix products cover all of them.
        """
        if (norm := getattr(module, "layer_norm_weight", None)) is not None:  # Transformer Engine fused the norm in
            inputs = rms_norm(inputs, norm, module.eps, module.zero_centered_gamma)
        a, b = self._factors[:2]
        if len(self._adapters) > 1:
            a, b = torch.cat(self._factors[::2]), torch.block_diag(*self._factors[1::2])
        if a.shape[1] != inputs.shape[-1]:
            a = a[:, self._param_slices[0].region[1]]
        if self._rows is not None:
            b = b.index_select(0, self._rows)
        # Under sequence parallelism the module gathers its input or scatters its output. The ranks do the same here
        # with the low-rank product.
        low_rank = F.linear(inputs, a)
        if self._param_slices[0].split is Split.INPUTS:
            low_rank = reduce_scatter_to_sequence_parallel_region(low_rank, group=self._group)
        else:
            low_rank = gather_from_sequence_parallel_region(low_rank, group=self._group)
        return F.linear(low_rank, b)

    def _grouped_term(self, inputs: Tensor, tokens_by_expert: Sequence[int] | Tensor) -> Tensor:
        """Computes the unscaled LoRA term of all the rank's experts, in two grouped matrix products.

        The inputs must be sorted by expert.
        """
        a, b = self._factors
        if not len(inputs):  # the grouped kernel refuses an empty batch, but each factor still needs a zero gradient
            return F.linear(F.linear(inputs, a[0]), b[0])
        if padding := -a.shape[1] % _GROUPED_WIDTH:
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        ends = torch.as_tensor(tokens_by_expert).cumsum(0, dtype=torch.int32).to(inputs.device, non_blocking=True)
        return F.grouped_mm(F.grouped_mm(inputs, a.mT, offs=ends), b.mT, offs=ends)
