"""Builds the language model's entries in the weight table, which maps Hugging Face tensors to Megatron parameters."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from nemo_ext.config.shape import Attention, DecoderShape, DeltaNet, Mixer
from nemo_ext.models.table import HEAD, HEAD_TENSOR, MTP_PREFIX, Shape, Split, WeightMapping


@dataclass(frozen=True)
class _Layers:
    """Builds the mappings from Hugging Face tensors to Megatron parameters for a set of decoder layers.

    Its methods take names that are relative to one layer.
    """

    prefix: str  # how the decoder's Hugging Face names begin
    hidden: int  # the hidden size
    numbers: tuple[int, ...]  # the indices of the layers

    def row(
        self, split: Split, megatron: Sequence[str], tensors: dict[str, Shape], sections: tuple[int, ...] = ()
    ) -> WeightMapping:
        """Returns the entry that maps these Hugging Face tensors to one Megatron parameter in each of the layers."""
        names = tuple(f"decoder.layers.*.{name}" for name in megatron)
        shapes = {f"{self.prefix}layers.*.{name}": size for name, size in tensors.items()}
        return WeightMapping(split, names, shapes, self.numbers, sections)

    def norm(self, name: str, size: int, *megatron: str) -> WeightMapping:
        """Returns the Hugging Face-to-Megatron mapping of a norm's weight. `name` is its Hugging Face module."""
        return self.row(Split.NONE, megatron, {f"{name}.weight": (size,)})


def decoder_rows(shape: DecoderShape, prefix: str) -> list[WeightMapping]:
    """Returns the Hugging Face-to-Megatron weight mappings of the embedding, decoder layers, final norm and LM head.

    `prefix` begins every Hugging Face name except the LM head's. The hash that identifies a model's weights (its
    fingerprint) depends on the order of the mappings.
    """
    hidden = shape.hidden
    embedding: tuple[str, ...] = ("embedding.word_embeddings.weight",)
    if shape.is_tied:
        embedding += (HEAD,)  # the last pipeline stage holds a copy of the embedding as its LM head
    rows = [WeightMapping(Split.OUTPUTS, embedding, {f"{prefix}embed_tokens.weight": (shape.vocab, hidden)})]
    rows += _block_rows(shape, prefix)
    if not shape.is_tied:
        rows.append(WeightMapping(Split.OUTPUTS, (HEAD,), {HEAD_TENSOR: (shape.vocab, hidden)}))
    return rows


def mtp_rows(shape: DecoderShape) -> list[WeightMapping]:
    """Returns the weight mappings of the multi-token prediction head, if any. Their Megatron names are `MtpHead`'s."""
    if not shape.mtp_layers:
        return []
    rows = [WeightMapping(Split.NONE, ("fc.weight",), {f"{MTP_PREFIX}fc.weight": (shape.hidden, 2 * shape.hidden)})]
    for part in ("embedding", "hidden"):
        tensor = f"{MTP_PREFIX}pre_fc_norm_{part}.weight"
        rows.append(WeightMapping(Split.NONE, (f"{part}_norm.weight",), {tensor: (shape.hidden,)}))
    return rows + _block_rows(shape.mtp_shape, MTP_PREFIX)


def _block_rows(shape: DecoderShape, prefix: str) -> list[WeightMapping]:
    """Returns the weight mappings of a decoder's layers and its final norm."""
    hidden, every = shape.hidden, _Layers(prefix, shape.hidden, tuple(range(shape.layers)))
    by_mixer = [_mixer_rows(mixer, replace(every, numbers=layers)) for mixer, layers in shape.kinds.items()]
    # Transformer Engine fuses the input norm into the mixer's first linear layer, so its name depends on the mixer.
    fused = [own[0].megatron[0].removeprefix("decoder.layers.*.").removesuffix("weight") for own in by_mixer]
    spellings = ["input_layernorm.weight", *(f"{module}layer_norm_weight" for module in fused)]
    rows = [every.norm("input_layernorm", hidden, *spellings)]
    rows += [row for own in by_mixer for row in own]

    rows += _expert_rows(shape, every) if shape.experts else _dense_rows(shape, every)
    rows.append(WeightMapping(Split.NONE, ("decoder.final_layernorm.weight",), {f"{prefix}norm.weight": (hidden,)}))
    return rows


def _mixer_rows(mixer: Mixer, layers: _Layers) -> list[WeightMapping]:
    if isinstance(mixer, DeltaNet):
        return _delta_net_rows(mixer, layers)
    assert isinstance(mixer, Attention)
    return _attention_rows(mixer, layers)


def _attention_rows(mixer: Attention, layers: _Layers) -> list[WeightMapping]:
    widths = {"q": 2 * mixer.queries if mixer.has_gate else mixer.queries, "k": mixer.keys, "v": mixer.keys}

    def qkv(kind: str, *inputs: int) -> WeightMapping:
        tensors = {f"self_attn.{x}_proj.{kind}": (width, *inputs) for x, width in widths.items()}
        return layers.row(Split.QKV, [f"self_attention.linear_qkv.{kind}"], tensors)

    rows = [qkv("weight", layers.hidden)]
    if mixer.has_bias:
        rows.append(qkv("bias"))
    if mixer.has_qk_norm:
        for x in "qk":
            rows.append(layers.norm(f"self_attn.{x}_norm", mixer.head_size, f"self_attention.{x}_layernorm.weight"))
    output: dict[str, Shape] = {"self_attn.o_proj.weight": (layers.hidden, mixer.queries)}
    return [*rows, layers.row(Split.INPUTS, ["self_attention.linear_proj.weight"], output)]


def _delta_net_rows(mixer: DeltaNet, layers: _Layers) -> list[WeightMapping]:
    def row(split: Split, megatron: str, tensors: dict[str, Shape], sections: tuple[int, ...] = ()) -> WeightMapping:
        named = {f"linear_attn.{name}": size for name, size in tensors.items()}
        return layers.row(split, [f"self_attention.{megatron}"], named, sections)

    channels = sum(mixer.convolved)
    widths = {"qkv": channels, "z": mixer.values, "b": mixer.value_heads, "a": mixer.value_heads}
    inputs: dict[str, Shape] = {f"in_proj_{x}.weight": (width, layers.hidden) for x, width in widths.items()}
    return [
        row(Split.SECTIONS, "in_proj.weight", inputs, mixer.inputs),
        row(Split.SECTIONS, "conv1d.weight", {"conv1d.weight": (channels, 1, mixer.taps)}, mixer.convolved),
        replace(row(Split.OUTPUTS, "A_log", {"A_log": (mixer.value_heads,)}), is_fp32=True),
        row(Split.OUTPUTS, "dt_bias", {"dt_bias": (mixer.value_heads,)}),
        replace(row(Split.NONE, "out_norm.weight", {"norm.weight": (mixer.value_size,)}), is_fp32=True),
        row(Split.INPUTS, "out_proj.weight", {"out_proj.weight": (layers.hidden, mixer.values)}),
    ]


def _dense_rows(shape: DecoderShape, layers: _Layers) -> list[WeightMapping]:
    spellings = ("pre_mlp_layernorm.weight", "mlp.linear_fc1.layer_norm_weight")
    norm = layers.norm("post_attention_layernorm", shape.hidden, *spellings)
    return [norm, *_mlp_rows(layers, "mlp", "mlp", shape.mlp_width)]


def _mlp_rows(layers: _Layers, megatron: str, name: str, width: int) -> list[WeightMapping]:
    """Returns the weight mappings of a gated MLP, whose module is `megatron` in Megatron and `name` in Hugging Face."""
    halves: dict[str, Shape] = {f"{name}.{half}_proj.weight": (width, layers.hidden) for half in ("gate", "up")}
    down: dict[str, Shape] = {f"{name}.down_proj.weight": (layers.hidden, width)}
    return [
        layers.row(Split.GATED, [f"{megatron}.linear_fc1.weight"], halves),
        layers.row(Split.INPUTS, [f"{megatron}.linear_fc2.weight"], down),
    ]


def _expert_rows(shape: DecoderShape, layers: _Layers) -> list[WeightMapping]:
    hidden, width, experts = shape.hidden, shape.mlp_width, shape.experts

    def stacked(linear: str, name: str, inputs: int, outputs: int) -> WeightMapping:
        spellings = [f"mlp.experts.local_experts.*.{linear}.weight", f"mlp.experts.{linear}.weight*"]
        return layers.row(Split.EXPERT, spellings, {f"mlp.experts.{name}": (experts, inputs, outputs)})

    rows = [
        layers.norm("post_attention_layernorm", hidden, "pre_mlp_layernorm.weight"),
        layers.row(Split.NONE, ["mlp.router.weight"], {"mlp.gate.weight": (experts, hidden)}),
        stacked("linear_fc1", "gate_up_proj", hidden, 2 * width),
        stacked("linear_fc2", "down_proj", width, hidden),
    ]
    if shape.shared_expert_width:
        rows += _mlp_rows(layers, "mlp.shared_experts", "mlp.shared_expert", shape.shared_expert_width)
        gate: dict[str, Shape] = {"mlp.shared_expert_gate.weight": (1, hidden)}
        rows.append(layers.row(Split.NONE, ["mlp.shared_experts.gate_weight"], gate))
    return rows
