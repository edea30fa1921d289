"""Gated DeltaNet between its two projections, over a prefix tree. The trainer and the transformers engine share it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.config.shape import DeltaNet
from nemo_ext.models.kernels.delta_rule import Rule, Runs, Tokens
from nemo_ext.packing.recurrence import rounds_of, with_histories
from nemo_ext.packing.tree import Pack


class _Round(NamedTuple):
    rows: Tensor
    runs: Runs
    parents: Tensor | None  # for each run, one of the round before


class Recurrence:
    """The way through one pack, as indices on a device."""

    def __init__(
        self, pack: Pack, taps: int, device: torch.device, order: np.ndarray | None = None, ends: Sequence[int] = ()
    ) -> None:
        """Tokens come and go in `order`, by default the row's. The states after `ends` are kept."""

        def tensor(values: np.ndarray | list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        size = len(pack.token_ids)
        order = np.arange(size) if order is None else order
        history, windows = with_histories(pack, taps - 1)
        self._history = tensor(np.append(np.argsort(order), size)[history])  # -1 picks a row of zeros

        self._rounds: list[_Round] = []
        places, count = np.empty(size, np.int64), 0
        ending_at: dict[int, int] = {}  # by a run's last token: its number among all runs
        first_of_the_last_round = 0
        for runs in rounds_of(pack, ends):
            parents = [ending_at[run.after] - first_of_the_last_round for run in runs] if self._rounds else []
            first_of_the_last_round = len(ending_at)
            for run in runs:
                places[run.rows[run.repeated :]] = count + np.arange(run.repeated, len(run.rows))
                ending_at[int(run.rows[-1])] = len(ending_at)
                count += len(run.rows)
            rows = tensor(windows[np.concatenate([run.rows for run in runs])])
            lengths = Runs([len(run.rows) for run in runs], device)
            self._rounds.append(_Round(rows, lengths, tensor(parents) if parents else None))
        self._places, self._ends = tensor(places[order]), tensor([ending_at[end] for end in ends])

    def with_histories(self, values: Tensor) -> Tensor:
        """[tokens, ...] as `packing.recurrence.with_histories` lays them out."""
        return torch.cat([values, torch.zeros_like(values[:1])]).index_select(0, self._history)

    def run(self, windows: Tokens, rule: Rule) -> tuple[Tensor, Tensor | None]:
        """`windows` has an entry for each window of that layout. Gives each token's output, and the kept states."""
        outputs: list[Tensor] = []
        states: list[Tensor] = []
        for rows, runs, parents in self._rounds:
            first = None if parents is None else states[-1].index_select(0, parents)
            output, last = rule(windows.at(rows), runs, first)
            outputs.append(output)
            states.append(last)
        kept = torch.cat(states).index_select(0, self._ends) if len(self._ends) else None
        return torch.cat(outputs).index_select(0, self._places), kept


@dataclass(frozen=True)
class Heads:
    """Some of a layer's heads, with their small weights."""

    shape: DeltaNet  # of these alone
    filters: Tensor  # [convolved channels, taps]
    log_rate: Tensor  # [value heads]
    step_bias: Tensor

    def tokens(self, taps: Sequence[Tensor], gates: Tensor) -> Tokens:
        """`taps` are the convolution's inputs, oldest first. `gates` are the projected strengths and decays."""
        filters = self.filters.float().T.contiguous()
        total = taps[0] * filters[0]
        for tap, weights in zip(taps[1:], filters[1:], strict=True):
            total = torch.addcmul(total, tap, weights)
        query, key, value = F.silu(total.to(taps[0].dtype)).split(self.shape.convolved, dim=1)
        strength, decay = gates.chunk(2, dim=1)
        return Tokens(
            query.unflatten(1, (self.shape.key_heads, -1)),
            key.unflatten(1, (self.shape.key_heads, -1)),
            value.unflatten(1, (self.shape.value_heads, -1)),
            -self.log_rate.float().exp() * F.softplus(decay.float() + self.step_bias),
            strength.sigmoid(),
        )

    def over_tree(self, mixed: Tensor, gates: Tensor, tree: Recurrence, rule: Rule) -> tuple[Tensor, Tensor | None]:
        """`mixed` are the projected queries, keys and values. Gives what `Recurrence.run` does."""
        mixed, reach = tree.with_histories(mixed), self.shape.taps - 1
        taps = [mixed[tap : len(mixed) - reach + tap] for tap in range(self.shape.taps)]
        return tree.run(self.tokens(taps, tree.with_histories(gates)[reach:]), rule)
