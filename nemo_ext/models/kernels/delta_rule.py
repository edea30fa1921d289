"""The gated delta rule, which is Gated DeltaNet's recurrence, for variable-length sequences with given initial states.

Queries and keys are normalised to unit length. At each token, a head's state S decays, is updated, and is then read:

    S <- decay * S;    S <- S + strength * key (value - key S);    output = query S / sqrt(key size)
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_CHUNK = 64  # how many tokens `chunked` solves for together
UNIT_EPS = 1e-6  # the epsilon of the L2 normalisation of queries and keys


class DeltaRuleInputs(NamedTuple):
    """The gated delta rule's inputs for each token. Each key head is shared by several consecutive value heads."""

    query: Tensor  # [tokens, key heads, key size]
    key: Tensor
    value: Tensor  # [tokens, value heads, value size]
    log_decay: Tensor  # fp32 [tokens, value heads]
    strength: Tensor  # [tokens, value heads]: how strongly the token updates the state, usually called beta

    def at(self, rows: Tensor) -> "DeltaRuleInputs":
        """Returns the inputs of the tokens at the indices `rows`."""
        return DeltaRuleInputs(*(each.index_select(0, rows) for each in self))


class _Chunks(NamedTuple):
    """Indices that arrange variable-length sequences into chunks of equal size.

    The first chunks of all sequences come first, longest sequence first, then their second chunks, and so on.
    """

    rows: Tensor  # [chunks, chunk size]: token indices, where one past the last token means padding
    live: list[int]  # how many sequences have a first chunk, how many a second, and so on
    order: Tensor  # the indices of the sequences, longest first
    places: Tensor  # each token's index in the flattened `rows`


@dataclass(frozen=True)
class SequenceLengths:
    """The lengths of the sequences in a flat batch of tokens, with index tensors built from them."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def host_offsets(self) -> Tensor:
        """The cumulative sequence lengths, starting from 0, as a CPU tensor of shape [sequences + 1]."""
        return torch.tensor([0, *itertools.accumulate(self.lengths)])

    @cached_property
    def offsets(self) -> Tensor:
        """The cumulative sequence lengths, starting from 0, on the device."""
        return self.host_offsets.to(self.device)

    @cached_property
    def chunks(self) -> _Chunks:
        """The indices that arrange the tokens into chunks of equal size, for the PyTorch gated delta rule `chunked`."""
        lengths, total = np.array(self.lengths), sum(self.lengths)
        size, order = min(_CHUNK, lengths.max()), np.argsort(-lengths, kind="stable")
        ends = lengths.cumsum()[order, None]
        starts = ends - lengths[order, None]
        parts = []
        for done in range(0, lengths.max(), size):
            live = np.count_nonzero(lengths > done)
            rows = starts[:live] + done + np.arange(size)
            parts.append(np.where(rows < ends[:live], rows, total))
        rows = np.concatenate(parts)
        tensors = [torch.tensor(each, device=self.device) for each in (rows, order, np.argsort(rows.ravel())[:total])]
        return _Chunks(tensors[0], list(map(len, parts)), *tensors[1:])


# An implementation of the delta rule: (inputs, sequence lengths, initial states) -> (outputs, final states).
# States are fp32 [sequences, value heads, key size, value size]. Initial states of None mean zeros.
type DeltaRuleKernel = Callable[[DeltaRuleInputs, SequenceLengths, Tensor | None], tuple[Tensor, Tensor]]


def rule_for(on_gpu: bool, dtype: torch.dtype) -> DeltaRuleKernel:
    """Returns the delta rule implementation to use: flash-linear-attention where possible, and otherwise PyTorch.

    flash-linear-attention has no CPU kernel, and in fp32 it would multiply with only 10 bits of mantissa.
    """
    return fla if on_gpu and dtype != torch.float32 else chunked


def fla(tokens: DeltaRuleInputs, runs: SequenceLengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule for all sequences in one call of flash-linear-attention's Triton kernels.

    Its queries and keys must have unit length already, as the Triton convolution gives them. `states` holds the initial
    states, or is None for zeros. Returns each token's output and each sequence's final state.
    """
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, log_decay, strength = (each[None] for each in tokens)
    output, last_states = chunk_gated_delta_rule(
        query,
        key,
        value,
        g=log_decay,
        beta=strength,
        initial_state=states,
        output_final_state=True,
        disable_recompute=True,  # keeping each chunk's state spares the backward pass a second recurrence
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return output.squeeze(0), last_states


def chunked(tokens: DeltaRuleInputs, runs: SequenceLengths, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """Runs the gated delta rule in plain PyTorch, in fp32 and on any device, a chunk of tokens at a time.

    The state updates within a chunk are found together by solving a triangular system. `states` holds the initial
    states, or is None for zeros. Returns each token's output and each sequence's final state.
    """
    chunks = runs.chunks

    def by_chunk(tensor: Tensor) -> Tensor:
        """Rearranges [tokens, heads, ...] into [chunks, heads, chunk size, ...].

        Padding is zero, so it neither decays nor updates the state.
        """
        padded = torch.cat([tensor, torch.zeros_like(tensor[:1])])
        return padded.index_select(0, chunks.rows.flatten()).unflatten(0, chunks.rows.shape).transpose(1, 2)

    query, key, value, log_decay, strength = map(by_chunk, _prepared(tokens))
    so_far, strength = log_decay.cumsum(2)[..., None], strength[..., None]
    is_later = torch.ones(so_far.shape[2], so_far.shape[2], dtype=torch.bool, device=runs.device).triu(1)
    between = (so_far - so_far.mT).masked_fill(is_later, -torch.inf).exp()  # [i, j]: the decay from token j to token i
    system = strength * (key @ key.mT) * between
    wanted = strength * torch.cat([value, key * so_far.exp()], dim=-1)
    solved = torch.linalg.solve_triangular(system, wanted, upper=False, unitriangular=True)
    from_values, from_state = solved.split([value.shape[-1], key.shape[-1]], dim=-1)
    at_the_end = so_far[:, :, -1:]
    parts = (
        from_values,
        from_state,
        query * so_far.exp(),
        (query @ key.mT) * between,
        (key * (at_the_end - so_far).exp()).mT,
        at_the_end.exp(),
    )

    if states is None:
        state = value.new_zeros(len(runs.lengths), value.shape[1], key.shape[-1], value.shape[-1])
    else:
        state = states.index_select(0, chunks.order)
    outputs, ended = [], []
    for from_values, from_state, reader, within, writer, decay in zip(
        *(part.split(chunks.live) for part in parts), strict=True
    ):
        state, done = state.split([len(decay), len(state) - len(decay)])
        ended.append(done)
        corrections = from_values - from_state @ state
        outputs.append(reader @ state + within @ corrections)
        state = decay * state + writer @ corrections
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1).index_select(0, chunks.places)
    return output.to(tokens.value.dtype), torch.cat([state, *reversed(ended)]).index_select(0, chunks.order.argsort())


def step(tokens: DeltaRuleInputs, states: Tensor) -> Tensor:
    """Runs the gated delta rule for one new token of each sequence, for decoding.

    Updates `states` in place, and returns the tokens' outputs.
    """
    query, key, value, log_decay, strength = _prepared(tokens)
    states *= log_decay.exp()[..., None, None]
    correction = strength[..., None, None] * (value[..., None, :] - key[..., None, :] @ states)
    states.addcmul_(key[..., None], correction)
    return (query[..., None, :] @ states)[..., 0, :].to(tokens.value.dtype)


def _prepared(tokens: DeltaRuleInputs) -> DeltaRuleInputs:
    """Converts the delta rule's inputs to fp32, with normalised queries and keys repeated for each value head.

    Keys get unit length, and queries a length of 1 / sqrt(key size).
    """

    def unit(vectors: Tensor, length: float) -> Tensor:
        size = vectors.shape[-1]
        scaled = F.rms_norm(vectors.float(), (size,), eps=UNIT_EPS / size) * (length / size**0.5)
        return scaled.repeat_interleave(tokens.value.shape[1] // vectors.shape[1], dim=1)

    query, key = unit(tokens.query, tokens.query.shape[-1] ** -0.5), unit(tokens.key, 1)
    return DeltaRuleInputs(query, key, tokens.value.float(), tokens.log_decay, tokens.strength.float())
