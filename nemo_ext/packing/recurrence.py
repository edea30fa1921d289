"""Schedules a recurrent layer, such as Gated DeltaNet, over a micro-batch that is packed as a prefix tree.

The kernel processes a batch of sequences, and returns a differentiable state only at the end of each. So the tree is
cut into runs of tokens, which are processed in rounds of one kernel call each. A run starts from the final state of a
run in the previous round.

The tree is cut only at the forks where that saves enough work. At any other fork, each branch recomputes the few tokens
since the last cut.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from nemo_ext.packing.tree import Pack

LEAST_SAVING = 128  # tokens that a cut must save, since each further round is another kernel call


@dataclass(frozen=True)
class Run:
    """One sequence for a recurrent kernel: consecutive tokens of one path through a micro-batch's prefix tree."""

    rows: np.ndarray  # the tokens' indices in the pack
    repeated: int  # how many leading tokens belong to another run, and are only recomputed here
    after: int  # the index of the preceding token, which ends a run of the previous round; -1 at the root


def segment_paths(pack: Pack) -> list[tuple[np.ndarray, int]]:
    """Returns the path from the prefix tree's root, and the shared prefix's length, of each segment of a micro-batch.

    A segment is the tokens that one trajectory adds to the tree. A path holds the indices in `pack` of the shared
    prefix's tokens, followed by those of the segment's own tokens.
    """
    paths = np.split(pack.key_rows, pack.key_lengths.cumsum()[:-1])
    return list(zip(paths, (pack.key_lengths - pack.query_lengths).tolist(), strict=True))


def split_into_rounds(pack: Pack, ends: Collection[int] = ()) -> list[list[Run]]:
    """Splits a micro-batch's prefix tree into runs of tokens for a recurrent layer, grouped by kernel call.

    Each run continues from the final state of a run in the previous group. Every token is in exactly one run outside
    that run's `repeated` prefix. A run also stops at each token index in `ends`, so that the state there is available.
    """
    paths = segment_paths(pack)
    is_cut = _cuts(pack, paths, ends)
    rounds: list[list[Run]] = []
    for path, shared in paths:
        edges = [0, *(np.flatnonzero(is_cut[path[:-1]]) + 1).tolist(), len(path)]
        for depth, (start, stop) in enumerate(itertools.pairwise(edges)):
            if stop > shared:
                if depth == len(rounds):
                    rounds.append([])
                after = int(path[start - 1]) if start else -1
                rounds[depth].append(Run(path[start:stop], max(shared - start, 0), after))
    return rounds


def with_histories(pack: Pack, reach: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns gather indices that let a causal convolution run over a micro-batch's prefix tree as one flat sequence.

    The first array lists each branch's own tokens, preceded by the `reach` tokens before them on their path, with -1
    where the path is too short. The second gives, for each token of `pack`, where its convolution window starts in the
    first.
    """
    parts = []
    for path, shared in segment_paths(pack):
        parts += [np.full(max(reach - shared, 0), -1), path[max(shared - reach, 0) :]]
    segment = np.arange(len(pack.query_lengths)).repeat(pack.query_lengths)
    return np.concatenate(parts), np.arange(len(segment)) + reach * segment


def _cuts(pack: Pack, paths: list[tuple[np.ndarray, int]], ends: Collection[int]) -> np.ndarray:
    """Chooses where to cut a prefix tree into the sequences that a recurrent layer's kernel processes.

    Returns a bool array [tokens], true where a sequence ends. The tree is cut at each of `ends`, and at each fork where
    that saves recomputing at least `LEAST_SAVING` tokens.
    """
    is_cut = np.zeros(len(pack.token_ids), bool)
    is_cut[list(ends)] = True
    passing = np.bincount(pack.key_rows)
    forks = {int(path[shared - 1]): path[:shared] for path, shared in paths if shared}
    for fork, path in sorted(forks.items()):  # ancestors first
        earlier = np.flatnonzero(is_cut[path])
        since_the_last = len(path) - (earlier[-1] + 1 if len(earlier) else 0)
        is_cut[fork] |= since_the_last * (passing[fork] - 1) >= LEAST_SAVING
    return is_cut
