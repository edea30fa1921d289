"""Gated DeltaNet's convolution and recurrence, over a micro-batch that is packed as a prefix tree.

This is the part of the layer between the input and output projections. The trainer and the transformers inference
engine both use it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.config.shape import DeltaNet
from nemo_ext.models.kernels.delta_rule import DeltaRuleInputs, DeltaRuleKernel, SequenceLengths
from nemo_ext.packing.recurrence import split_into_rounds, with_histories
from nemo_ext.packing.tree import Pack


class _Round(NamedTuple):
    """The sequences that one call of the delta rule processes: those at the same depth of the prefix tree."""

    rows: Tensor  # the index of each token's convolution window
    runs: SequenceLengths
    parents: Tensor | None  # for each sequence, the one in the previous round whose final state it starts from


class TreeRecurrence:
    """The index tensors for running a recurrent layer over one micro-batch's prefix tree.

    The tree is cut into sequences, which run in rounds by depth. Each sequence starts from the final state of its
    parent in the previous round.
    """

    def __init__(
        self, pack: Pack, taps: int, device: torch.device, order: np.ndarray | None = None, ends: Sequence[int] = ()
    ) -> None:
        """Builds the indices for running a recurrent layer over the prefix tree of the micro-batch `pack`.

        `taps` is the kernel size of the layer's convolution. `order` is the order of the tokens in the inputs and
        outputs, by default the pack's own. `ends` lists the tokens after which `run` should return the recurrent state.
        """

        def tensor(values: np.ndarray | list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.long, device=device)

        size = len(pack.token_ids)
        order = np.arange(size) if order is None else order
        history, windows = with_histories(pack, taps - 1)
        self._history = tensor(np.append(np.argsort(order), size)[history])  # -1 picks a row of zeros

        self._rounds: list[_Round] = []
        places, count = np.empty(size, np.int64), 0
        ending_at: dict[int, int] = {}  # maps a sequence's last token to the sequence's number over all rounds
        first_of_the_last_round = 0
        for runs in split_into_rounds(pack, ends):
            parents = [ending_at[run.after] - first_of_the_last_round for run in runs] if self._rounds else []
            first_of_the_last_round = len(ending_at)
            for run in runs:
                places[run.rows[run.repeated :]] = count + np.arange(run.repeated, len(run.rows))
                ending_at[int(run.rows[-1])] = len(ending_at)
                count += len(run.rows)
            rows = tensor(windows[np.concatenate([run.rows for run in runs])])
            lengths = SequenceLengths([len(run.rows) for run in runs], device)
            self._rounds.append(_Round(rows, lengths, tensor(parents) if parents else None))
        self._places, self._ends = tensor(places[order]), tensor([ending_at[end] for end in ends])

    def with_histories(self, values: Tensor) -> Tensor:
        """Rearranges a prefix tree's [tokens, ...] so that a causal convolution can run over it as one flat sequence.

        Each branch's own tokens are preceded by the earlier tokens that its convolution needs, or by zeros where there
        are too few. `packing.recurrence.with_histories` defines the layout.
        """
        return torch.cat([values, torch.zeros_like(values[:1])]).index_select(0, self._history)

    def run(self, windows: DeltaRuleInputs, rule: DeltaRuleKernel) -> tuple[Tensor, Tensor | None]:
        """Runs the gated delta rule over a prefix tree, with one kernel call for the sequences at each depth.

        `windows` has an entry for each convolution window in the layout that `with_histories` gives. Returns each
        token's output, and the states after the tokens in the constructor's `ends`, or None if there are none.
        """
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
class DeltaNetHeads:
    """Some or all of a Gated DeltaNet layer's heads, with their convolution and decay weights."""

    shape: DeltaNet  # counts only these heads
    filters: Tensor  # [convolved channels, kernel size]: the convolution's weights
    log_rate: Tensor  # [value heads]: the checkpoint's `A_log`
    step_bias: Tensor  # [value heads]: the checkpoint's `dt_bias`

    def tokens(self, taps: Sequence[Tensor], gates: Tensor) -> DeltaRuleInputs:
        """Applies the causal convolution and the activations, and returns the delta rule's inputs for each token.

        `taps` has one tensor of inputs for each position of the convolution's kernel, oldest first. `gates` holds the
        projected update strengths and decays.
        """
        filters = self.filters.float().T.contiguous()
        total = taps[0] * filters[0]
        for tap, weights in zip(taps[1:], filters[1:], strict=True):
            total = torch.addcmul(total, tap, weights)
        query, key, value = F.silu(total.to(taps[0].dtype)).split(self.shape.convolved, dim=1)
        strength, decay = gates.chunk(2, dim=1)
        return DeltaRuleInputs(
            query.unflatten(1, (self.shape.key_heads, -1)),
            key.unflatten(1, (self.shape.key_heads, -1)),
            value.unflatten(1, (self.shape.value_heads, -1)),
            -self.log_rate.float().exp() * F.softplus(decay.float() + self.step_bias),
            strength.sigmoid(),
        )

    def over_tree(
        self, mixed: Tensor, gates: Tensor, tree: TreeRecurrence, rule: DeltaRuleKernel
    ) -> tuple[Tensor, Tensor | None]:
        """Runs the convolution and the delta rule over a prefix tree.

        `mixed` holds the projected queries, keys and values, and `gates` the projected update strengths and decays.
        Returns each token's output, and the recurrent states that `tree` was asked to keep, if any.
        """
        mixed, reach = tree.with_histories(mixed), self.shape.taps - 1
        taps = [mixed[tap : len(mixed) - reach + tap] for tap in range(self.shape.taps)]
        return tree.run(self.tokens(taps, tree.with_histories(gates)[reach:]), rule)
