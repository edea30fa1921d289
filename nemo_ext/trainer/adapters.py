"""LoRA on a rank's layers.

A linear layer's weight is merged with its adapters just for its forward pass. So Megatron's and Transformer Engine's
own modules run unchanged in every layout, and the trainer rounds the merged weights as the engines get them. Those have
no gradient: the adapters' come straight from the layer's input and its output's gradient, through the low rank.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.layers import rms_norm
from nemo_ext.models.lora import AdapterTable, adapter_tensor, matrix_key
from nemo_ext.models.table import Piece, Row, Split
from nemo_ext.trainer.stage import Stage

_EXPERT_ATTRIBUTES = ("allreduce", "tensor_model_parallel", "partition_dim", "partition_stride")


class _Adapter(nn.Module):
    """Whole on every tensor-parallel rank, and the same at the start in every layout."""

    def __init__(self, outputs: int, inputs: int, rank: int, scale: float, like: Tensor, seed: str) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
        self.A = nn.Parameter(((2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5).to(like))
        self.B = nn.Parameter(like.new_zeros(outputs, rank))
        self.scale = scale

    def merged(self, piece: Piece) -> Tensor:
        rows, columns = _region(piece)
        return torch.addmm(piece.matrix, self.B[rows], self.A[:, columns], alpha=self.scale)

    def gradients(self, pieces: Sequence[Piece], inputs: Tensor, of_outputs: Tensor) -> tuple[Tensor, Tensor]:
        """This rank's share of A's and of B's. `of_outputs` has the pieces' rows in turn."""
        rows, columns = [_region(piece)[0] for piece in pieces], _region(pieces[0])[1]
        b = torch.cat([self.B[own] for own in rows])
        of_a, of_b = torch.zeros_like(self.A), torch.zeros_like(self.B)
        of_a[:, columns].addmm_((of_outputs @ b).T, inputs, alpha=self.scale)
        of_rows = torch.zeros_like(b).addmm_(of_outputs.T, inputs @ self.A[:, columns].T, alpha=self.scale)
        for own, values in zip(rows, of_rows.split([len(piece.matrix) for piece in pieces]), strict=True):
            of_b[own] = values
        return of_a, of_b


def _region(piece: Piece) -> tuple[slice, ...]:
    """Where a piece lies in its adapter's matrix."""
    return (slice(None), slice(None)) if piece.split is Split.EXPERT else piece.region


def _matrix_of(piece: Piece) -> tuple[str, int]:
    """Its tensor, and for an expert which."""
    return piece.name, piece.region[0].start if piece.split is Split.EXPERT else 0


class Adapters:
    """Constructing it freezes the model, and adds the adapters to its layers."""

    def __init__(self, stage: Stage, base: list[Row], table: AdapterTable, seed: int) -> None:
        self.table, self._seed, self.is_on = table, seed, True
        self._adapters: dict[tuple[str, int], _Adapter] = {}
        for chunk in stage.chunks:
            chunk.requires_grad_(False)
            by_module: dict[str, list[Piece]] = defaultdict(list)
            for piece in filter(self.adapts, chunk.pieces(base)):
                by_module[piece.parameter.rpartition(".")[0]].append(piece)
                if _matrix_of(piece) not in self._adapters:
                    self._add(chunk, piece)
            for name, pieces in by_module.items():
                _AdaptedLinear(self, chunk.get_submodule(name), pieces, chunk.pg_collection.tp)

    def adapts(self, piece: Piece) -> bool:
        """Whether the piece has an adapter."""
        return adapter_tensor(piece.name, "A") in self.table.tensor_shapes

    def adapter_for(self, piece: Piece) -> _Adapter:
        """That of a piece which has one."""
        return self._adapters[_matrix_of(piece)]

    @contextmanager
    def off(self) -> Iterator[None]:
        """The model is then the one that training started from. For forward passes only."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    @torch.no_grad()
    def merged(self, piece: Piece) -> Tensor:
        """The piece's `matrix` with its adapter added, if it has one."""
        return self.adapter_for(piece).merged(piece) if self.adapts(piece) else piece.matrix

    def merged_view(self, piece: Piece) -> Tensor:
        """The same, shaped as its `view`."""
        return self.merged(piece).T[None] if piece.split is Split.EXPERT else self.merged(piece)

    def _add(self, chunk: VisionLanguageModel, piece: Piece) -> None:
        layer = chunk.decoder.layers[int(piece.parameter.split(".")[2])]
        if not hasattr(layer, "adapters"):
            layer.adapters = nn.ModuleDict()
        key, settings, weight = matrix_key(piece.name), self.table.settings, piece.whole
        outputs, inputs, is_expert = self.table.matrices[key]
        seed = f"{self._seed} {piece.name} {_matrix_of(piece)[1]}"
        adapter = _Adapter(outputs, inputs, settings.rank, settings.alpha / settings.rank, weight, seed)
        self._adapters[_matrix_of(piece)] = adapter
        if is_expert:
            attributes = {name: getattr(weight, name) for name in _EXPERT_ATTRIBUTES if hasattr(weight, name)}
            if key not in layer.adapters:
                layer.adapters[key] = nn.ModuleList()
            layer.adapters[key].append(adapter)
        else:
            attributes = {"sequence_parallel": chunk.config.sequence_parallel}  # each rank uses a part of it
            layer.adapters[key] = adapter
        for parameter in adapter.parameters():
            vars(parameter).update(attributes)


class _AdaptedLinear:
    """Hooks one module. It has one weight, or in Transformer Engine's grouped kind one for each expert."""

    def __init__(self, adapters: Adapters, module: Any, pieces: Sequence[Piece], tensor_group: Any) -> None:
        self._adapters, self._module, self._pieces, self._group = adapters, module, pieces, tensor_group
        self._by_weight: dict[str, list[Piece]] = defaultdict(list)
        self._by_adapter: dict[_Adapter, list[int]] = defaultdict(list)  # the numbers of its pieces
        for number, piece in enumerate(pieces):
            self._by_weight[piece.parameter.rpartition(".")[2]].append(piece)
            self._by_adapter[adapters.adapter_for(piece)].append(number)
        self._factors = [factor for adapter in self._by_adapter for factor in (adapter.A, adapter.B)]
        module.register_forward_pre_hook(self._merge)
        module.register_forward_hook(self._restore, always_call=True)
        module.register_forward_hook(self._lead_gradients_to_the_adapters)

    def _merge(self, *_: Any) -> None:
        if not self._adapters.is_on:
            return
        ensure_params_ready(self._factors)
        with torch.no_grad():
            for name, pieces in self._by_weight.items():
                blocks = [self._adapters.adapter_for(piece).merged(piece) for piece in pieces]
                self._module._parameters[name] = torch.cat(blocks) if len(blocks) > 1 else blocks[0]

    def _restore(self, *_: Any) -> None:
        for name, pieces in self._by_weight.items():
            self._module._parameters[name] = pieces[0].whole

    def _lead_gradients_to_the_adapters(self, _: Any, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
        if not torch.is_grad_enabled():
            return None
        inputs, *tokens_by_expert = arguments
        counts = torch.as_tensor(tokens_by_expert[0]).tolist() if tokens_by_expert else [len(inputs)]
        return _WithAdapterGradients.apply(outputs[0], inputs, self, counts, *self._factors), *outputs[1:]

    def gradients(self, inputs: Tensor, of_outputs: Tensor, counts: list[int]) -> list[Tensor]:
        """Those of its adapters' factors. `counts` are the tokens of each expert."""
        split = self._pieces[0].split
        if split is Split.EXPERT:
            each = zip(self._by_adapter, self._pieces, inputs.split(counts), of_outputs.split(counts), strict=True)
            return [found for adapter, piece, *own in each for found in adapter.gradients([piece], *own)]

        if (norm := getattr(self._module, "layer_norm_weight", None)) is not None:  # fused by Transformer Engine
            inputs = rms_norm(inputs, norm, self._module.eps, self._module.zero_centered_gamma)
        # Under sequence parallelism, each rank has only some tokens of the side that is not split by features.
        if split is Split.INPUTS:
            of_outputs = gather_from_sequence_parallel_region(of_outputs, group=self._group)
        else:
            inputs = gather_from_sequence_parallel_region(inputs, group=self._group)
        by_piece = of_outputs.flatten(0, -2).split([len(piece.matrix) for piece in self._pieces], dim=1)
        found: list[Tensor] = []
        for adapter, numbers in self._by_adapter.items():
            own = torch.cat([by_piece[number] for number in numbers], dim=1)
            found += adapter.gradients([self._pieces[number] for number in numbers], inputs.flatten(0, -2), own)
        return found


class _WithAdapterGradients(torch.autograd.Function):
    """Passes a linear layer's output on as it is."""

    @staticmethod
    def forward(
        ctx: Any, outputs: Tensor, inputs: Tensor, linear: _AdaptedLinear, counts: list[int], *factors: Tensor
    ) -> Tensor:
        ctx.save_for_backward(inputs)
        ctx.linear, ctx.counts = linear, counts
        return outputs.view_as(outputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (inputs,) = ctx.saved_tensors
        return gradient, None, None, None, *ctx.linear.gradients(inputs, gradient, ctx.counts)
