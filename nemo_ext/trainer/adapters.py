"""LoRA on a rank's layers: it adds the adapters, and merges them into the weights for a refit or an export."""

import zlib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from nemo_ext.models.decoder import VisionLanguageModel
from nemo_ext.models.dither import dithered
from nemo_ext.models.lora import AdapterTable, adapter_tensor, matrix_key
from nemo_ext.models.table import ParameterSlice, Split, WeightMapping
from nemo_ext.trainer.adapted_linear import AdaptedLinear, Adapter
from nemo_ext.trainer.stage import Stage

_EXPERT_ATTRIBUTES = ("allreduce", "tensor_model_parallel", "partition_dim", "partition_stride")


def _new_adapter(outputs: int, inputs: int, rank: int, like: Tensor, seed: str) -> Adapter:
    """An adapter that changes nothing yet, and is the same in every layout."""
    generator = torch.Generator().manual_seed(zlib.crc32(seed.encode()))
    a = (2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5
    return Adapter(a.to(like), like.new_zeros(outputs, rank))


def _matrix_of(piece: ParameterSlice) -> tuple[str, int]:
    """The name of a piece's tensor, and the number of its expert or else 0."""
    return piece.name, piece.region[0].start if piece.split is Split.EXPERT else 0


class Adapters:
    """Constructing it freezes the model, and adds the adapters to its layers."""

    def __init__(self, stage: Stage, base: list[WeightMapping], table: AdapterTable, seed: int) -> None:
        self.table, self._seed, self.is_on = table, seed, True
        self._adapters: dict[tuple[str, int], Adapter] = {}
        self._scale = table.settings.alpha / table.settings.rank
        for chunk in stage.chunks:
            chunk.requires_grad_(False)
            by_module: dict[str, list[ParameterSlice]] = defaultdict(list)
            for piece in filter(self.adapts, chunk.pieces(base)):
                by_module[piece.parameter.rpartition(".")[0]].append(piece)
                if _matrix_of(piece) not in self._adapters:
                    self._add(chunk, piece)
            for name, pieces in by_module.items():
                module, adapters = chunk.get_submodule(name), [self._adapters[_matrix_of(piece)] for piece in pieces]
                AdaptedLinear(module, pieces, adapters, self._scale, chunk.pg_collection.tp, lambda: self.is_on)

    def adapts(self, piece: ParameterSlice) -> bool:
        """Whether the piece has an adapter."""
        return adapter_tensor(piece.name, "A") in self.table.tensor_shapes

    @contextmanager
    def off(self) -> Iterator[None]:
        """The model is then the one that training started from. For forward passes only."""
        self.is_on = False
        try:
            yield
        finally:
            self.is_on = True

    def merged(self, piece: ParameterSlice) -> Tensor:
        """The piece's `matrix` with its adapter added, if it has one."""
        return self.merged_view(piece)[0].T if piece.split is Split.EXPERT else self.merged_view(piece)

    @torch.no_grad()
    def merged_view(self, piece: ParameterSlice) -> Tensor:
        """The piece's `view` with its adapter added, if it has one."""
        if not self.adapts(piece):
            return piece.view
        adapter, is_expert = self._adapters[_matrix_of(piece)], piece.split is Split.EXPERT
        rows, columns = (slice(None), slice(None)) if is_expert else piece.region
        merged = piece.matrix.float().addmm(adapter.B[rows].float(), adapter.A[:, columns].float(), alpha=self._scale)
        return dithered(merged.T[None] if is_expert else merged, piece.view.dtype, piece.name, piece.region)

    def _add(self, chunk: VisionLanguageModel, piece: ParameterSlice) -> None:
        layer = chunk.decoder.layers[int(piece.parameter.split(".")[2])]
        if not hasattr(layer, "adapters"):
            layer.adapters = nn.ModuleDict()
        key, settings, weight = matrix_key(piece.name), self.table.settings, piece.whole
        outputs, inputs, is_expert = self.table.matrices[key]
        seed = f"{self._seed} {piece.name} {_matrix_of(piece)[1]}"
        adapter = _new_adapter(outputs, inputs, settings.rank, weight, seed)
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
