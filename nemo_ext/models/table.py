"""The weight table: how Hugging Face tensors correspond to Megatron parameters.

One table drives loading, export and refit. In names, the first * is a layer and the second an expert.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

from torch import Tensor, nn

from nemo_ext.config.layout import DecoderShape

type Shape = tuple[int, ...]

HEAD, HEAD_TENSOR = "output_layer.weight", "lm_head.weight"


class Split(Enum):
    """How a parameter is arranged and divided between ranks."""

    NONE = auto()  # whole on every tensor-parallel rank
    OUTPUTS = auto()  # by rows; Megatron's may be padded at the end
    INPUTS = auto()  # by columns
    QKV = auto()  # three tensors, interleaved by key-value head and split by rows
    GATED = auto()  # two tensors, each split by rows, one above the other
    EXPERT = auto()  # [experts, inputs, outputs] on disk; one transposed parameter for each expert


@dataclass(frozen=True)
class Row:
    """A Megatron parameter and the Hugging Face tensors that make it up. A `*` is a layer's or expert's number."""

    split: Split
    megatron: tuple[str, ...]  # the local layer spec's spelling, then Transformer Engine's if it differs
    tensors: dict[str, Shape]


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


def decoder_rows(shape: DecoderShape, prefix: str) -> list[Row]:
    """The language model's part of the table. `prefix` begins its Hugging Face names, except the head's."""
    hidden, width, experts = shape.hidden, shape.mlp_width, shape.experts
    queries, keys = shape.heads * shape.head_size, shape.kv_heads * shape.head_size

    def layer(split: Split, megatron: Sequence[str], tensors: dict[str, Shape]) -> Row:
        names = tuple(f"decoder.layers.*.{name}" for name in megatron)
        return Row(split, names, {f"{prefix}layers.*.{name}": size for name, size in tensors.items()})

    def expert(linear: str) -> list[str]:
        return [f"mlp.experts.local_experts.*.{linear}.weight", f"mlp.experts.{linear}.weight*"]

    def qkv(kind: str, *inputs: int) -> Row:
        tensors = {f"self_attn.{x}_proj.{kind}": (queries if x == "q" else keys, *inputs) for x in "qkv"}
        return layer(Split.QKV, [f"self_attention.linear_qkv.{kind}"], tensors)

    def norm(name: str, *megatron: str) -> Row:
        return layer(Split.NONE, megatron, {f"{name}.weight": (shape.head_size if "self_attn" in name else hidden,)})

    if experts:
        mlp = [
            norm("post_attention_layernorm", "pre_mlp_layernorm.weight"),
            layer(Split.NONE, ["mlp.router.weight"], {"mlp.gate.weight": (experts, hidden)}),
            layer(Split.EXPERT, expert("linear_fc1"), {"mlp.experts.gate_up_proj": (experts, hidden, 2 * width)}),
            layer(Split.EXPERT, expert("linear_fc2"), {"mlp.experts.down_proj": (experts, width, hidden)}),
        ]
    else:
        halves: dict[str, Shape] = {f"mlp.{half}_proj.weight": (width, hidden) for half in ("gate", "up")}
        mlp = [
            norm("post_attention_layernorm", "pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight"),
            layer(Split.GATED, ["mlp.linear_fc1.weight"], halves),
            layer(Split.INPUTS, ["mlp.linear_fc2.weight"], {"mlp.down_proj.weight": (hidden, width)}),
        ]
    embedding: tuple[str, ...] = ("embedding.word_embeddings.weight",)
    if shape.is_tied:
        embedding += (HEAD,)  # the last stage then holds a copy
    rows = [
        Row(Split.OUTPUTS, embedding, {f"{prefix}embed_tokens.weight": (shape.vocab, hidden)}),
        norm("input_layernorm", "input_layernorm.weight", "self_attention.linear_qkv.layer_norm_weight"),
        qkv("weight", hidden),
    ]
    if shape.has_qkv_bias:
        rows.append(qkv("bias"))
    rows += [
        *[norm(f"self_attn.{x}_norm", f"self_attention.{x}_layernorm.weight") for x in "qk" if shape.has_qk_norm],
        layer(Split.INPUTS, ["self_attention.linear_proj.weight"], {"self_attn.o_proj.weight": (hidden, queries)}),
        *mlp,
        Row(Split.NONE, ("decoder.final_layernorm.weight",), {f"{prefix}norm.weight": (hidden,)}),
    ]
    if not shape.is_tied:
        rows.append(Row(Split.OUTPUTS, (HEAD,), {HEAD_TENSOR: (shape.vocab, hidden)}))
    return rows


def vision_rows(module: nn.Module, prefix: str) -> list[Row]:
    """The tower is transformers' own module, so its names carry over."""
    return [
        Row(Split.NONE, (f"vision.{name}",), {prefix + name: tuple(parameter.shape)})
        for name, parameter in module.named_parameters()
    ]


def tensor_shapes(table: Sequence[Row], layers: int) -> dict[str, Shape]:
    """Every tensor of the checkpoint, a layer at a time."""
    patterns = {name: shape for row in table for name, shape in row.tensors.items()}
    shapes = {name: shape for name, shape in patterns.items() if "*" not in name}
    for layer in range(layers):
        shapes |= {name.replace("*", str(layer)): shape for name, shape in patterns.items() if "*" in name}
    return shapes


def is_adapter(parameter: str) -> bool:
    """Whether a Megatron parameter of this name belongs to LoRA."""
    return ".adapters." in parameter


def expert_tensors(table: Sequence[Row], layers: int) -> frozenset[str]:
    """The names, in every layer, of the tensors that stack experts."""
    return frozenset(tensor_shapes([row for row in table if row.split is Split.EXPERT], layers))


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
        for hf_name, corner, view in _cut(tensor.detach(), row.split, full, indices, shape, place):
            corner += (0,) * (view.ndim - len(corner))
            region = tuple(slice(start, start + size) for start, size in zip(corner, view.shape, strict=True))
            if piece := Piece(hf_name, region, view, row.split, name, tensor).rows(0, full[hf_name][0]):
                yield piece


_INDEX = re.compile(r"(?<=\.)\d+(?=\.)|(?<=\.weight)\d+$")


def _cut(
    tensor: Tensor, split: Split, full: dict[str, Shape], indices: list[int], shape: DecoderShape, place: Place
) -> Iterator[tuple[str, tuple[int, ...], Tensor]]:
    """Each view, with the Hugging Face tensor that it is in and its first index there."""
    name = next(iter(full))
    match split:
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
        case Split.QKV:
            sizes = [size[0] // shape.kv_heads for size in full.values()]
            heads = tensor.split(sum(sizes))
            for head, block in enumerate(heads, start=place.tensor_rank * len(heads)):
                for name, view in zip(full, block.split(sizes), strict=True):
                    yield name, (head * len(view),), view
