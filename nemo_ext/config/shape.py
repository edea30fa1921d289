"""A decoder's sizes, in the same terms for every family, with what each kind of layer costs."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass


class Mixer(ABC):
    """The part of a layer through which a token learns of those before it. Counts are in elements."""

    @property
    @abstractmethod
    def projected(self) -> int:
        """The widths of all that is projected from the hidden state or back to it, so its weights over that width."""

    @abstractmethod
    def divided_heads(self, tensor: int, context: int) -> tuple[str, int, int, str]:
        """The keys whose ranks share out its heads, how many ranks those are, how many heads, and their name."""

    @property
    @abstractmethod
    def engine_heads(self) -> tuple[int, str]:
        """Those that an engine's tensor-parallel ranks share out, and their name."""

    @abstractmethod
    def mixing_flops(self, tokens: float, pairs: float) -> float:
        """Beside the projections. `pairs` counts, for each token, itself and those before it."""

    @abstractmethod
    def activations(self, key_repeats: float, is_recomputed: bool) -> float:
        """What it keeps for each token's backward pass. `key_repeats` is how often a shared token is gathered."""

    @abstractmethod
    def context_traffic(self, ranks: int) -> float:
        """What a context-parallel rank receives for each of its own tokens."""

    def cache(self, ranks: int) -> int:
        """What one of an engine's tensor-parallel ranks keeps for each token."""
        return 0

    def state(self, ranks: int) -> int:
        """What it keeps for each sequence, in fp32."""
        return 0


@dataclass(frozen=True)
class Attention(Mixer):
    """Softmax attention with grouped keys and values."""

    heads: int
    kv_heads: int
    head_size: int
    has_qk_norm: bool = False
    has_bias: bool = False
    has_gate: bool = False  # on its output, projected beside the queries

    @property
    def queries(self) -> int:
        """The width of all heads' together."""
        return self.heads * self.head_size

    @property
    def keys(self) -> int:
        """Likewise. The values are as wide."""
        return self.kv_heads * self.head_size

    @property
    def projected(self) -> int:
        return (3 if self.has_gate else 2) * self.queries + 2 * self.keys

    def divided_heads(self, tensor: int, context: int) -> tuple[str, int, int, str]:
        return "parallel.tensor", tensor, self.kv_heads, "key-value heads"

    @property
    def engine_heads(self) -> tuple[int, str]:
        return self.heads, "attention heads"  # it repeats the keys and values where there are too few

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
    """Gated DeltaNet: a short convolution, and a recurrence over a matrix for each value head."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def keys(self) -> int:
        """The width of all heads' together. The queries are as wide."""
        return self.key_heads * self.key_size

    @property
    def values(self) -> int:
        """Likewise."""
        return self.value_heads * self.value_size

    @property
    def convolved(self) -> tuple[int, ...]:
        """The widths of queries, keys and values."""
        return self.keys, self.keys, self.values

    @property
    def inputs(self) -> tuple[int, ...]:
        """Those, and then the output's gate, the strength of each write, and the decay."""
        return *self.convolved, self.values, self.value_heads, self.value_heads

    @property
    def projected(self) -> int:
        return sum(self.inputs) + self.values

    def divided_heads(self, tensor: int, context: int) -> tuple[str, int, int, str]:
        return "parallel.tensor x parallel.context", tensor * context, *self.engine_heads

    @property
    def engine_heads(self) -> tuple[int, str]:
        return self.key_heads, "recurrent key heads"

    def mixing_flops(self, tokens: float, pairs: float) -> float:
        return 3 * 2 * tokens * self.values * self.key_size  # the state is asked twice, and written once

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
    """The language model's sizes and features."""

    mixers: tuple[Mixer, ...]  # one for each layer
    hidden: int
    mlp_width: int  # of each expert, where there are experts
    vocab: int
    norm_eps: float
    experts: int = 0
    top_k: int = 0
    shared_expert_width: int = 0  # of a gated one that every token takes as well
    deepstack_levels: int = 0
    has_centred_norms: bool = False  # which scale by one plus their weight
    is_tied: bool = False  # the head is the embedding

    @property
    def layers(self) -> int:
        """How many there are."""
        return len(self.mixers)

    @property
    def kinds(self) -> dict[Mixer, tuple[int, ...]]:
        """Each different mixer, with the layers that have it."""
        layers: dict[Mixer, tuple[int, ...]] = {}
        for layer, mixer in enumerate(self.mixers):
            layers[mixer] = (*layers.get(mixer, ()), layer)
        return layers

    @property
    def attention(self) -> Attention:
        """That of the layers which attend. Every model has some."""
        return next(mixer for mixer in self.mixers if isinstance(mixer, Attention))

    def cache(self, ranks: int) -> int:
        """`Mixer.cache`, over all layers."""
        return sum(mixer.cache(ranks) for mixer in self.mixers)

    def state(self, ranks: int = 1) -> int:
        """`Mixer.state`, over all layers."""
        return sum(mixer.state(ranks) for mixer in self.mixers)

    def padded_vocab(self, tensor: int) -> int:
        """Rounded up so that each of `tensor` ranks holds a multiple of 128 rows."""
        return math.ceil(self.vocab / (128 * tensor)) * 128 * tensor

    @property
    def dense_weights(self) -> int:
        """The matrices of all layers, less the routed experts and the MLPs that stand in their place."""
        return self.hidden * sum(mixer.projected + 3 * self.shared_expert_width for mixer in self.mixers)

    @property
    def head_in_layers(self) -> float:
        """Roughly, the head's time over a layer's, of which only about half goes to its matrix products."""
        layer = self.dense_weights / self.layers + 3 * max(self.top_k, 1) * self.mlp_width * self.hidden
        return self.vocab * self.hidden / layer / 2

    @property
    def parameters(self) -> int:
        """Roughly: the matrices alone."""
        mlp = 3 * max(self.experts, 1) * self.mlp_width
        return self.dense_weights + self.hidden * ((2 - self.is_tied) * self.vocab + self.layers * mlp)
