"""Describes a language model's dimensions in the same terms for every model family.

Each kind of layer also gives its sizes and FLOPs, from which the parallel layout is checked and memory and time are
estimated.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property


class Mixer(ABC):
    """The dimensions and costs of a decoder layer's token mixer, which is either attention or a recurrence.

    The mixer is the part of a layer through which a token gets information from earlier tokens. All sizes are counted
    in elements, not bytes.
    """

    @property
    @abstractmethod
    def projection_width(self) -> int:
        """The summed widths of the input and output projections of an attention or recurrent layer.

        Multiplied by the hidden size, this gives the number of weights in those projections.
        """

    @abstractmethod
    def trainer_head_split(self) -> tuple[tuple[str, ...], int, str]:
        """Describes how the trainer splits an attention or recurrent layer's heads over ranks.

        Returns the keys in `parallel` whose product is the number of ranks, the number of heads, and the heads' name
        for an error message.
        """

    @property
    @abstractmethod
    def engine_heads(self) -> tuple[int, str]:
        """The number of heads that an inference engine splits over tensor-parallel ranks, and their name in errors."""

    @abstractmethod
    def mixing_flops(self, tokens: float, pairs: float) -> float:
        """Returns the FLOPs of the attention or recurrence itself in a forward pass, without the projections.

        `pairs` is the number of query-key pairs: each token is paired with itself and with every token before it.
        """

    @abstractmethod
    def activations(self, key_repeats: float, is_recomputed: bool) -> float:
        """Returns the activation elements that an attention or recurrent layer stores per token for the backward pass.

        `key_repeats` is how many times the keys and values of a token in a shared prefix are gathered. `is_recomputed`
        says that the attention or recurrence itself is recomputed in the backward pass.
        """

    @abstractmethod
    def context_traffic(self, ranks: int) -> float:
        """Returns how many elements one of `ranks` context-parallel ranks receives for each token that it holds."""

    def cache(self, ranks: int) -> int:
        """Returns one layer's KV cache elements per token on one of an engine's `ranks` tensor-parallel ranks."""
        return 0

    def state(self, ranks: int) -> int:
        """Returns the fp32 elements of recurrent state per sequence on one of `ranks` tensor-parallel ranks."""
        return 0


@dataclass(frozen=True)
class Attention(Mixer):
    """The dimensions and costs of a softmax attention layer with grouped-query attention."""

    heads: int
    kv_heads: int
    head_size: int
    has_qk_norm: bool = False
    has_bias: bool = False
    has_gate: bool = False  # whether the output has a gate, which is projected together with the queries

    @property
    def queries(self) -> int:
        """The width of a token's queries, over all heads."""
        return self.heads * self.head_size

    @property
    def keys(self) -> int:
        """The width of a token's keys, over all key-value heads. Its values have the same width."""
        return self.kv_heads * self.head_size

    @property
    def projection_width(self) -> int:
        return (3 if self.has_gate else 2) * self.queries + 2 * self.keys

    def trainer_head_split(self) -> tuple[tuple[str, ...], int, str]:
        return ("tensor",), self.kv_heads, "key-value heads"

    @property
    def engine_heads(self) -> tuple[int, str]:
        return self.heads, "attention heads"  # an engine replicates the key-value heads if there are too few

    def mixing_flops(self, tokens: float, pairs: float) -> float:
        return 4 * self.queries * pairs

    def activations(self, key_repeats: float, is_recomputed: bool) -> float:
        kept: float = 3 * self.queries + 2 * self.keys
        if self.has_qk_norm:
            kept += self.queries + self.keys
        if self.has_gate:
            kept += 4 * self.queries  # the gate, its sigmoid in fp32, and the product
        return kept + 2 * self.keys * (1 if is_recomputed else key_repeats)

    def context_traffic(self, ranks: int) -> float:
        return (ranks - 1) * 2 * self.keys

    def cache(self, ranks: int) -> int:
        return 2 * math.ceil(self.kv_heads / ranks) * self.head_size


@dataclass(frozen=True)
class DeltaNet(Mixer):
    """The dimensions and costs of a Gated DeltaNet layer, which is a kind of linear attention.

    The layer applies a short convolution, and then a recurrence whose state is one matrix for each value head.
    """

    key_heads: int
    value_heads: int
    key_size: int  # the width of one key head
    value_size: int  # the width of one value head
    taps: int  # the convolution's kernel size

    @property
    def keys(self) -> int:
        """The width of a token's keys, over all key heads. Its queries have the same width."""
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        """The width of a token's values, over all value heads."""
        return self.value_heads * self.value_size

    @property
    def convolved(self) -> tuple[int, ...]:
        """The widths of the three inputs that pass through the convolution: queries, keys and values."""
        return self.keys, self.keys, self.values

    @property
    def inputs(self) -> tuple[int, ...]:
        """The widths of the input projection's parts: queries, keys, values, output gate, write strength and decay."""
        return *self.convolved, self.values, self.value_heads, self.value_heads

    @property
    def projection_width(self) -> int:
        return sum(self.inputs) + self.values

    def trainer_head_split(self) -> tuple[tuple[str, ...], int, str]:
        return ("tensor", "context"), *self.engine_heads

    @property
    def engine_heads(self) -> tuple[int, str]:
        return self.key_heads, "recurrent key heads"

    def mixing_flops(self, tokens: float, pairs: float) -> float:
        return 3 * 2 * tokens * self.values * self.key_size  # the state is read twice and written once per token

    def activations(self, key_repeats: float, is_recomputed: bool) -> float:
        gating = 8 * self.values  # mostly in fp32
        recurrence = 0 if is_recomputed else 4 * sum(self.convolved) + self.values
        return sum(self.inputs) + gating + recurrence

    def context_traffic(self, ranks: int) -> float:
        return (ranks - 1) / ranks * sum(self.inputs)

    def state(self, ranks: int) -> int:
        return (self.values * self.key_size + (self.taps - 1) * sum(self.convolved)) // ranks


@dataclass(frozen=True)
class DecoderShape:
    """The dimensions and architectural features of a model's language decoder, independent of its family."""

    mixers: tuple[Mixer, ...]  # the token mixer of each layer
    hidden: int  # the hidden size
    mlp_width: int  # the intermediate size of the MLP or, in a model with experts, of each expert
    vocab: int
    norm_eps: float
    experts: int = 0  # the number of routed experts in a layer; 0 for a dense model
    top_k: int = 0  # the number of experts that each token is routed to
    shared_expert_width: int = 0  # the intermediate size of a gated expert that every token also uses; 0 for none
    deepstack_levels: int = 0  # how many of the first layers take DeepStack features from the vision tower
    has_centred_norms: bool = False  # whether the norms scale by 1 + weight instead of by weight
    is_tied: bool = False  # whether the output head shares the embedding's weights
    mtp_layers: int = 0  # the layers of the multi-token prediction (MTP) head, which no other size here counts

    @property
    def layers(self) -> int:
        """The number of decoder layers."""
        return len(self.mixers)

    @cached_property
    def kinds(self) -> dict[Mixer, tuple[int, ...]]:
        """A mapping from each kind of attention or recurrence in the model to the indices of the layers that use it."""
        layers: dict[Mixer, tuple[int, ...]] = {}
        for layer, mixer in enumerate(self.mixers):
            layers[mixer] = (*layers.get(mixer, ()), layer)
        return layers

    @property
    def attention(self) -> Attention:
        """The dimensions of the model's softmax attention layers. Every model has at least one such layer."""
        return next(mixer for mixer in self.mixers if isinstance(mixer, Attention))

    @property
    def mtp_shape(self) -> "DecoderShape":
        """The dimensions of the MTP head's layers, as a decoder of their own. They all have softmax attention."""
        return replace(self, mixers=(self.attention,) * self.mtp_layers, deepstack_levels=0, mtp_layers=0)

    def cache(self, ranks: int) -> int:
        """Returns the KV cache elements per token, over all layers, on one of `ranks` tensor-parallel ranks."""
        return sum(mixer.cache(ranks) for mixer in self.mixers)

    def state(self, ranks: int = 1) -> int:
        """Returns the recurrent state's elements per sequence, over all layers, on one of `ranks` engine ranks.

        The ranks are tensor parallel. The result is 0 for a model without recurrent layers.
        """
        return sum(mixer.state(ranks) for mixer in self.mixers)

    def padded_vocab(self, tensor: int) -> int:
        """Returns the vocabulary size, rounded up so that each of `tensor` ranks holds a multiple of 128 rows."""
        return math.ceil(self.vocab / (128 * tensor)) * 128 * tensor

    @property
    def dense_weights(self) -> int:
        """The number of weights in all layers' attention or recurrence projections and shared experts.

        This leaves out the routed experts and, in a model without experts, the MLPs.
        """
        return self.hidden * sum(mixer.projection_width + 3 * self.shared_expert_width for mixer in self.mixers)

    @property
    def head_cost_in_layers(self) -> float:
        """The estimated compute time of the output head, as a multiple of one decoder layer's time.

        The estimate compares their matrix products, and assumes that those take about half of a layer's time.
        """
        layer = self.dense_weights / self.layers + 3 * max(self.top_k, 1) * self.mlp_width * self.hidden
        return self.vocab * self.hidden / layer / 2

    @property
    def parameters(self) -> int:
        """The decoder's approximate number of parameters, counting only its weight matrices and embeddings."""
        mlp = 3 * max(self.experts, 1) * self.mlp_width
        return self.dense_weights + self.hidden * ((2 - self.is_tied) * self.vocab + self.layers * mlp)
