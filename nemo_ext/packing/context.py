"""Splits a pack's row over context-parallel ranks.

A segment cut in two is a parent and a child. So a rank's pieces are segments again, whose keys are picked out of all
the ranks' keys, and attention is the same call after an all-gather.
"""

from dataclasses import replace

import numpy as np

from nemo_ext.packing.tree import Pack

_BLOCKS_PER_RANK = 4  # more balance better, but each repeats its ancestors' keys
_FP8_BLOCK = 128  # tokens that share a scale, and are gathered together


def row_multiple(tensor: int, context: int, fp8: bool = False) -> int:
    """What a row's length must be a multiple of."""
    if fp8:
        return tensor * context * _FP8_BLOCK
    return tensor * context * (_BLOCKS_PER_RANK if context > 1 else 1)


def keys_seen(pack: Pack) -> np.ndarray:
    """[tokens]: how many keys each attends to."""
    ends = pack.query_lengths.cumsum()
    return np.arange(1, ends[-1] + 1) + (pack.key_lengths - ends).repeat(pack.query_lengths)


def deal_rows(pack: Pack, ranks: int) -> np.ndarray:
    """[ranks, tokens / ranks]: equally many tokens for each, and about equally much attention."""
    blocks = np.arange(len(pack.token_ids)).reshape(ranks * _BLOCKS_PER_RANK, -1)
    costs = keys_seen(pack)[blocks].sum(1)
    held = np.argsort(costs, kind="stable").reshape(_BLOCKS_PER_RANK, ranks).T.copy()
    while True:  # the busiest rank trades a block, for as long as that helps
        loads = costs[held].sum(1)
        busiest = loads.argmax()
        relief = costs[held[busiest], None, None] - costs[held]  # [its block, other rank, their block]
        after = np.maximum(loads[busiest] - relief, loads[:, None] + relief)
        if after.min() >= loads[busiest]:
            break
        own, other, theirs = np.unravel_index(after.argmin(), after.shape)
        held[busiest, own], held[other, theirs] = held[other, theirs], held[busiest, own]
    return blocks[np.sort(held)].reshape(ranks, -1)


def context_shard(pack: Pack, rank: int, ranks: int) -> tuple[Pack, np.ndarray]:
    """The rank's part, whose `key_rows` count through all ranks' rows in turn; and which of the targets it has."""
    if ranks == 1:
        return pack, np.arange(len(pack.target_ids))
    dealt = deal_rows(pack, ranks)
    rows, gathered = dealt[rank], np.argsort(dealt.ravel())
    local, is_here = gathered % len(rows), gathered // len(rows) == rank

    segment = np.arange(len(pack.query_lengths)).repeat(pack.query_lengths)[rows]
    lasts = np.flatnonzero(np.r_[(np.diff(rows) != 1) | (np.diff(segment) != 0), True])  # of each piece
    key_lengths, key_starts = keys_seen(pack)[rows[lasts]], (pack.key_lengths.cumsum() - pack.key_lengths)
    paths = [
        pack.key_rows[start : start + size] for start, size in zip(key_starts[segment[lasts]], key_lengths, strict=True)
    ]
    images, targets = is_here[pack.image_rows], np.flatnonzero(is_here[pack.target_rows])
    shard = replace(
        pack,
        token_ids=pack.token_ids[rows],
        padding=int((rows >= len(pack.token_ids) - pack.padding).sum()),
        positions=pack.positions[:, rows],
        query_lengths=np.diff(lasts, prepend=-1),
        key_lengths=key_lengths,
        key_rows=gathered[np.concatenate(paths)],
        image_rows=local[pack.image_rows[images]],
        feature_rows=pack.feature_rows[images],
        target_rows=local[pack.target_rows[targets]],
        target_ids=pack.target_ids[targets],
        routes=None if pack.routes is None else pack.routes[rows],
    )
    return shard, targets
