"""The gated delta rule over runs of any lengths, each from a state of its own.

With unit queries and keys, a head's state S decays and is corrected at each token, and is then read:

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

_CHUNK = 64  # tokens that are solved for together
_UNIT_EPS = 1e-6


class Tokens(NamedTuple):
    """What the rule takes of each token. A key head serves several consecutive value heads."""

    query: Tensor  # [tokens, key heads, key size]
    key: Tensor
    value: Tensor  # [tokens, value heads, value size]
    log_decay: Tensor  # fp32 [tokens, value heads]
    strength: Tensor

    def at(self, rows: Tensor) -> "Tokens":
        """These of them."""
        return Tokens(*(each.index_select(0, rows) for each in self))


class _Chunks(NamedTuple):
    """The first chunks of all runs come first, longest run first, then their second ones, and so on."""

    rows: Tensor  # [chunks, chunk size]; one past the last token stands for padding
    live: list[int]  # how many runs have a first chunk, a second, ...
    order: Tensor  # the runs, longest first
    places: Tensor  # of each token among the rows


@dataclass(frozen=True)
class Runs:
    """How some tokens divide into sequences."""

    lengths: list[int]
    device: torch.device

    @cached_property
    def host_offsets(self) -> Tensor:
        """[runs + 1]"""
        return torch.tensor([0, *itertools.accumulate(self.lengths)])

    @cached_property
    def offsets(self) -> Tensor:
        """The same, on the device."""
        return self.host_offsets.to(self.device)

    @cached_property
    def chunks(self) -> _Chunks:
        """For `chunked`."""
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


# States are fp32 [runs, value heads, key size, value size], or None for zeros. Gives outputs, and the last states.
type Rule = Callable[[Tokens, Runs, Tensor | None], tuple[Tensor, Tensor]]


def rule_for(on_gpu: bool, dtype: torch.dtype) -> Rule:
    """flash-linear-attention has no kernel for a CPU, and in fp32 would multiply with 10 bits of mantissa."""
    return fla if on_gpu and dtype != torch.float32 else chunked


def fla(tokens: Tokens, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """All runs in one call of flash-linear-attention's Triton kernels."""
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
        use_qk_l2norm_in_kernel=True,
        cu_seqlens=runs.offsets,
        cu_seqlens_cpu=runs.host_offsets,
    )
    return output[0], last_states


def chunked(tokens: Tokens, runs: Runs, states: Tensor | None) -> tuple[Tensor, Tensor]:
    """In PyTorch and fp32, on any device. Within a chunk, the corrections solve a triangular system."""
    chunks = runs.chunks

    def by_chunk(tensor: Tensor) -> Tensor:
        """[chunks, heads, chunk size, ...]. Padding neither decays nor writes."""
        padded = torch.cat([tensor, torch.zeros_like(tensor[:1])])
        return padded.index_select(0, chunks.rows.flatten()).unflatten(0, chunks.rows.shape).transpose(1, 2)

    query, key, value, log_decay, strength = map(by_chunk, _prepared(tokens))
    so_far, strength = log_decay.cumsum(2)[..., None], strength[..., None]
    is_later = torch.ones(so_far.shape[2], so_far.shape[2], dtype=torch.bool, device=runs.device).triu(1)
    between = (so_far - so_far.mT).masked_fill(is_later, -torch.inf).exp()  # what is left at i of a write at j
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


def step(tokens: Tokens, states: Tensor) -> Tensor:
    """One token of each sequence, for decoding. The states change in place."""
    query, key, value, log_decay, strength = _prepared(tokens)
    states *= log_decay.exp()[..., None, None]
    correction = strength[..., None, None] * (value[..., None, :] - key[..., None, :] @ states)
    states.addcmul_(key[..., None], correction)
    return (query[..., None, :] @ states)[..., 0, :].to(tokens.value.dtype)


def _prepared(tokens: Tokens) -> Tokens:
    """In fp32, with a unit key and a scaled unit query for each value head."""

    def unit(vectors: Tensor, length: float) -> Tensor:
        size = vectors.shape[-1]
        scaled = F.rms_norm(vectors.float(), (size,), eps=_UNIT_EPS / size) * (length / size**0.5)
        return scaled.repeat_interleave(tokens.value.shape[1] // vectors.shape[1], dim=1)

    query, key = unit(tokens.query, tokens.query.shape[-1] ** -0.5), unit(tokens.key, 1)
    return Tokens(query, key, tokens.value.float(), tokens.log_decay, tokens.strength.float())
