"""The weight table: how Hugging Face tensors correspond to Megatron parameters.

One table drives loading, export and refit. In names, the first * is a layer and the second an expert.
"""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from torch import Tensor, nn

from nemo_ext.config.shape import Attention, DecoderShape

type Shape = tuple[int, ...]

HEAD, HEAD_TENSOR = "output_layer.weight", "lm_head.weight"


class Split(Enum):
    """How a parameter is arranged and divided between ranks."""

    NONE = auto()  # whole on every tensor-parallel rank
    OUTPUTS = auto()  # by rows; Megatron's may be padded at the end
    INPUTS = auto()  # by columns
    QKV = auto()  # three tensors, interleaved by key-value head and split by rows
    GATED = auto()  # two tensors, each split by rows, one above the other
    SECTIONS = auto()  # likewise for any runs of rows, of which a tensor may have several
    EXPERT = auto()  # [experts, inputs, outputs] in the table; one transposed parameter for each expert


class ExpertFiles(Enum):
    """How a family's released files store a layer's experts."""

    INPUTS_FIRST = auto()  # stacked as in the table
    OUTPUTS_FIRST = auto()  # stacked as transformers holds them
    SINGLE = auto()  # a tensor for each matrix of each expert


@dataclass(frozen=True)
class Row:
    """A Megatron parameter and the Hugging Face tensors that make it up. A `*` is a layer's or expert's number."""

    split: Split
    megatron: tuple[str, ...]  # the local layer spec's spelling, then Transformer Engine's if it differs
    tensors: dict[str, Shape]
    layers: tuple[int, ...] = ()  # that have it; none for a parameter outside the layers
    sections: tuple[int, ...] = ()  # for Split.SECTIONS: their rows, through all of its tensors in turn
    is_fp32: bool = False  # whatever the model's dtype, as in the released files

    @property
    def elements(self) -> int:
        """In one layer."""
        return sum(map(math.prod, self.tensors.values()))


@dataclass(frozen=True)
class Piece:
    """A part of a local parameter, and where it lies in a Hugging Face tensor."""

    name: str
    region: tuple[slice, ...]
    view: Tensor
    split: Split
    parameter: str  # Megatron's name for the tensor that the view is into, within its chunk of layers
    whole: Tensor  # that tensor

    @cached_property
    def matrix(self) -> Tensor:
        """The view as the parameter has it: for an expert, [outputs, inputs]."""
        return self.view[0].T if self.split is Split.EXPERT else self.view

    @property
    def is_tied_copy(self) -> bool:
        """Whether it is a head that only repeats the embedding."""
        return self.parameter == HEAD and self.name != HEAD_TENSOR

    def rows(self, start: int, stop: int) -> "Piece | None":
        """The part within these rows of the Hugging Face tensor."""
        first = self.region[0].start
        start, stop = max(start, first), min(stop, self.region[0].stop)
        if start >= stop:
            return None
        region = (slice(start, stop), *self.region[1:])
        return replace(self, region=region, view=self.view[start - first : stop - first])


@dataclass(frozen=True)
class Place:
    """A rank's coordinates in the model."""

    tensor_rank: int = 0
    first_layer: int = 0
    first_expert: int = 0


def vision_rows(module: nn.Module, prefix: str) -> list[Row]:
    """The tower is transformers' own module, so its names carry over."""
    return [
        Row(Split.NONE, (f"vision.{name}",), {prefix + name: tuple(parameter.shape)})
        for name, parameter in module.named_parameters()
    ]


def tensor_shapes(table: Sequence[Row]) -> dict[str, Shape]:
    """Every tensor of the checkpoint, a layer at a time."""
    shapes = {name: shape for row in table if not row.layers for name, shape in row.tensors.items()}
    in_layers = [row for row in table if row.layers]
    for layer in sorted({layer for row in in_layers for layer in row.layers}):
        for row in in_layers:
            if layer in row.layers:
                shapes |= {name.replace("*", str(layer)): shape for name, shape in row.tensors.items()}
    return shapes


def is_adapter(parameter: str) -> bool:
    """Whether a Megatron parameter of this name belongs to LoRA."""
    return ".adapters." in parameter


def expert_tensors(table: Sequence[Row]) -> frozenset[str]:
    """The names, in every layer, of the tensors that stack experts."""
    return frozenset(tensor_shapes([row for row in table if row.split is Split.EXPERT]))


def single_experts(name: str, shape: Shape) -> list[dict[str, Shape]]:
    """For each expert of a stacked tensor, the matrices that it is stored as otherwise, one above the other."""
    (module, _, matrix), (experts, inputs, outputs) = name.rpartition("."), shape
    parts = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
    size = (outputs // len(parts), inputs)
    return [{f"{module}.{expert}.{part}.weight": size for part in parts} for expert in range(experts)]


def local_pieces(
    tensors: dict[str, Tensor], table: Sequence[Row], shape: DecoderShape, place: Place
) -> Iterator[Piece]:
    """Views into a rank's parameters (or their gradients), which are given by Megatron name."""
    rows = {name: row for row in table for name in row.megatron}
    for name, tensor in tensors.items():
        in_layer = name.startswith("decoder.layers.")
        indices = [int(index) for index in _INDEX.findall(name)] if in_layer else []
        row = rows[_INDEX.sub("*", name) if in_layer else name]
        layer = str(place.first_layer + indices[0]) if in_layer else ""
        full = {pattern.replace("*", layer): size for pattern, size in row.tensors.items()}
        for hf_name, corner, view in _cut(tensor.detach(), row, full, indices, shape, place):
            corner += (0,) * (view.ndim - len(corner))
            region = tuple(slice(start, start + size) for start, size in zip(corner, view.shape, strict=True))
            if piece := Piece(hf_name, region, view, row.split, name, tensor).rows(0, full[hf_name][0]):
                yield piece


# With the Hugging Face tensor that it is in, and its first index there.
type _View = tuple[str, tuple[int, ...], Tensor]

_INDEX = re.compile(r"(?<=\.)\d+(?=\.)|(?<=\.weight)\d+$")


def _cut(
    tensor: Tensor, row: Row, full: dict[str, Shape], indices: list[int], shape: DecoderShape, place: Place
) -> Iterator[_View]:
    name = next(iter(full))
    match row.split:
        case Split.NONE:
            yield name, (), tensor
        case Split.OUTPUTS:
            yield name, (place.tensor_rank * len(tensor),), tensor
        case Split.INPUTS:
            yield name, (0, place.tensor_rank * tensor.shape[1]), tensor
        case Split.EXPERT:
            yield name, (place.first_expert + indices[1],), tensor.T[None]
        case Split.GATED:
            for name, view in zip(full, tensor.chunk(2), strict=True):
                yield name, (place.tensor_rank * len(view),), view
        case Split.SECTIONS:
            yield from _cut_sections(tensor, row.sections, full, place.tensor_rank)
        case Split.QKV:
            yield from _cut_heads(tensor, shape.attention, full, place.tensor_rank)


def _cut_sections(tensor: Tensor, sections: Sequence[int], full: dict[str, Shape], rank: int) -> Iterator[_View]:
    ranks = sum(sections) // len(tensor)
    names, start = list(full), 0
    for section, view in zip(sections, tensor.split([section // ranks for section in sections]), strict=True):
        if start == full[names[0]][0]:
            names, start = names[1:], 0
        yield names[0], (start + rank * len(view),), view
        start += section


def _cut_heads(tensor: Tensor, attention: Attention, full: dict[str, Shape], rank: int) -> Iterator[_View]:
    sizes = [size[0] // attention.kv_heads for size in full.values()]
    groups = tensor.split(sum(sizes))
    for group, block in enumerate(groups, start=rank * len(groups)):
        for number, (name, view) in enumerate(zip(full, block.split(sizes), strict=True)):
            first = group * len(view)
            if number or not attention.has_gate:
                yield name, (first,), view
                continue
            # Megatron has a group's queries and then its gates; transformers has each head's two together.
            for half, rows in enumerate(view.chunk(2)):
                for head, part in enumerate(rows.split(attention.head_size)):
                    yield name, (first + (2 * head + half) * attention.head_size,), part
