"""LoRA on a rank's layers.

A layer's weights are merged with their adapters just for its forward pass. So Megatron's and Transformer Engine's own
modules run unchanged in every layout, and the trainer rounds the merged weights as the engines get them.
"""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from megatron.core.utils import ensure_params_ready
from torch import Tensor, nn

from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.lora import AdapterTable, adapter_tensor, matrix_key
from nemo_ext.models.table import Piece, Row, Split

_EXPERT_ATTRIBUTES = ("allreduce", "tensor_model_parallel", "partition_dim", "partition_stride")


class _Adapter(nn.Module):
    """Whole on every tensor-parallel rank, and the same at the start in every layout."""

    def __init__(self, outputs: int, inputs: int, rank: int, like: Tensor, seed: str) -> None:
        super().__init__()
        generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
        self.A = nn.Parameter(((2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5).to(like))
        self.B = nn.Parameter(like.new_zeros(outputs, rank))


class Adapters:
    """Constructing it freezes the model, and adds the adapters to its layers."""

    def __init__(self, model: VisionLanguageModel, base: list[Row], table: AdapterTable, seed: int) -> None:
        self.table, self._model, self._seed, self._is_on = table, model.requires_grad_(False), seed, True
        self._of_piece: dict[tuple[str, str], _Adapter] = {}  # by parameter and tensor
        by_layer: dict[int, dict[str, list[Piece]]] = defaultdict(lambda: defaultdict(list))
        for piece in model.pieces(base):
            if adapter_tensor(piece.name, "A") in table.tensor_shapes:
                by_layer[int(piece.parameter.split(".")[2])][piece.parameter].append(piece)
        for index, parameters in by_layer.items():
            layer = model.decoder.layers[index]
            layer.adapters = nn.ModuleDict()
            for piece in (piece for pieces in parameters.values() for piece in pieces):
                if (piece.parameter, piece.name) not in self._of_piece:
                    self._add(layer.adapters, piece)
            originals = {name: model.get_parameter(name) for name in parameters}
            layer.register_forward_pre_hook(partial(self._merge, parameters, originals))
            layer.register_forward_hook(partial(self._restore, originals), always_call=True)

    def _add(self, adapters: Any, piece: Piece) -> None:
        key, weight = matrix_key(piece.name), self._model.get_parameter(piece.parameter)
        outputs, inputs, is_expert = self.table.matrices[key]
        seed = f"{self._seed} {piece.name} {piece.region[0].start if is_expert else 0}"
        adapter = _Adapter(outputs, inputs, self.table.settings.rank, weight, seed)
        self._of_piece[piece.parameter, piece.name] = adapter
        if is_expert:
            attributes = {name: getattr(weight, name) for name in _EXPERT_ATTRIBUTES if hasattr(weight, name)}
            adapters[key] = (adapters[key] if key in adapters else nn.ModuleList()).append(adapter)
        else:
            attributes = {"sequence_parallel": self._model.config.sequence_parallel}  # each rank uses a part of it
            adapters[key] = adapter
        for parameter in adapter.parameters():
            vars(parameter).update(attributes)

    @contextmanager
    def off(self) -> Iterator[None]:
        """The model is then the one that training started from. For forward passes only."""
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    @torch.no_grad()
    def merged_view(self, piece: Piece) -> Tensor:
        """The piece's values with its adapter added, if it has one."""
        if (piece.parameter, piece.name) not in self._of_piece:
            return piece.view
        return (
            self._merged(piece, piece.view[0].T).T[None]
            if piece.split is Split.EXPERT
            else self._merged(piece, piece.view)
        )

    def _merged(self, piece: Piece, block: Tensor) -> Tensor:
        adapter, settings = self._of_piece[piece.parameter, piece.name], self.table.settings
        rows, columns = (slice(None), slice(None)) if piece.split is Split.EXPERT else piece.region
        return torch.addmm(block, adapter.B[rows], adapter.A[:, columns], alpha=settings.alpha / settings.rank)

    def _merge(self, parameters: dict[str, list[Piece]], originals: dict[str, Any], layer: Any, *_: Any) -> None:
        if not self._is_on:
            return
        ensure_params_ready(layer.adapters.parameters())
        for name, pieces in parameters.items():
            blocks = originals[name].split([piece.view.numel() // originals[name].shape[1] for piece in pieces])
            self._set(name, torch.cat([self._merged(*pair) for pair in zip(pieces, blocks, strict=True)]))

    def _restore(self, originals: dict[str, Any], *_: Any) -> None:
        for name, weight in originals.items():
            self._set(name, weight)

    def _set(self, name: str, weight: Tensor) -> None:
        module, _, attribute = name.rpartition(".")
        self._model.get_submodule(module)._parameters[attribute] = weight
