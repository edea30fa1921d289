"""How a recurrence goes through a pack's tree.

A kernel takes runs of tokens side by side, and gives a state with a gradient only at the end of each. So the tree is
cut at its important forks, and goes in rounds: each run starts from the state of one in the round before. The few
tokens between a cut and a minor fork are simply gone through again.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from nemo_ext.packing.tree import Pack

LEAST_SAVING = 128  # tokens that a cut must save, since each further round is another call


@dataclass(frozen=True)
class Run:
    """Consecutive tokens of a path, as places in the row."""

    rows: np.ndarray
    repeated: int  # how many of the first belong to another run
    after: int  # the place before its first, which ends a run of the round before; -1 at the root


def segment_paths(pack: Pack) -> list[tuple[np.ndarray, int]]:
    """Each segment's whole path through the row, and how much of that comes before its own tokens."""
    paths = np.split(pack.key_rows, pack.key_lengths.cumsum()[:-1])
    return list(zip(paths, (pack.key_lengths - pack.query_lengths).tolist(), strict=True))


def rounds_of(pack: Pack, ends: Collection[int] = ()) -> list[list[Run]]:
    """Every token is new in exactly one run. A run also stops at each of `ends`, whose states are wanted."""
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
    """For a convolution: the row with each segment's last `reach` ancestors before it, and -1 for any that it lacks.

    Also gives the place in that at which each token's window begins.
    """
    parts = []
    for path, shared in segment_paths(pack):
        parts += [np.full(max(reach - shared, 0), -1), path[max(shared - reach, 0) :]]
    segment = np.arange(len(pack.query_lengths)).repeat(pack.query_lengths)
    return np.concatenate(parts), np.arange(len(segment)) + reach * segment


def _cuts(pack: Pack, paths: list[tuple[np.ndarray, int]], ends: Collection[int]) -> np.ndarray:
    """[tokens]: whether runs end after each."""
    is_cut = np.zeros(len(pack.token_ids), bool)
    is_cut[list(ends)] = True
    passing = np.bincount(pack.key_rows)
    forks = {int(path[shared - 1]): path[:shared] for path, shared in paths if shared}
    for fork, path in sorted(forks.items()):  # ancestors first
        earlier = np.flatnonzero(is_cut[path])
        since_the_last = len(path) - (earlier[-1] + 1 if len(earlier) else 0)
        is_cut[fork] |= since_the_last * (passing[fork] - 1) >= LEAST_SAVING
    return is_cut
