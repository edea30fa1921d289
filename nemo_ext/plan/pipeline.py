"""Simulates Megatron's one-forward-one-backward (1F1B) pipeline schedule, to estimate its time with the bubbles."""

from typing import NamedTuple

import numpy as np


class _Pass(NamedTuple):
    """The forward or backward pass of one micro-batch (`pack`) through one chunk of layers."""

    pack: int
    chunk: int
    is_backward: bool


def pipeline_seconds(forward: np.ndarray, backward: np.ndarray | None, stages: int) -> float:
    """Simulates the one-forward-one-backward pipeline schedule, and returns the seconds until its last pass ends.

    `forward` and `backward` give each pass's seconds, with shape [micro-batches, chunks]. A chunk is a consecutive
    range of layers. With virtual stages there are more chunks than `stages`. If `backward` is None, only forward passes
    run. Communication is assumed to take no time.
    """
    packs, chunks = forward.shape
    if stages == 1:
        return float(forward.sum() + (0 if backward is None else backward.sum()))
    costs: list[list[list[float]]] = [forward.tolist(), [] if backward is None else backward.tolist()]
    waiting = [_order(stage, stages, packs, chunks // stages, backward is not None)[::-1] for stage in range(stages)]
    ends: dict[_Pass, float] = {}
    clocks = [0.0] * stages
    while any(waiting):
        finished = len(ends)
        for stage, passes in enumerate(waiting):
            while passes and ((needed := _dependency_of(passes[-1], chunks)) is None or needed in ends):
                now = passes.pop()
                start = max(clocks[stage], ends[needed] if needed else 0)
                ends[now] = clocks[stage] = start + costs[now.is_backward][now.pack][now.chunk]
        assert len(ends) > finished, "the schedule waits for itself"
    return max(clocks)


def _dependency_of(now: _Pass, chunks: int) -> _Pass | None:
    """Returns the forward or backward pass that must finish before the pass `now` can start in a pipeline schedule.

    Returns None for a forward pass through the model's first chunk of layers.
    """
    if not now.is_backward:
        return now._replace(chunk=now.chunk - 1) if now.chunk else None
    return now._replace(chunk=now.chunk + 1) if now.chunk + 1 < chunks else now._replace(is_backward=False)


def _order(stage: int, stages: int, packs: int, virtual: int, trains: bool) -> list[_Pass]:
    """Returns the forward and backward passes of one pipeline stage in the order of the 1F1B schedule.

    Micro-batches are taken `stages` at a time. They go forward through each of the stage's chunks of layers in turn,
    and backward through those chunks in reverse.
    """
    forwards, backwards = [], []
    for first in range(0, packs, stages):
        for own in range(virtual):
            for pack in range(first, min(first + stages, packs)):
                forwards.append(_Pass(pack, own * stages + stage, is_backward=False))
                backwards.append(_Pass(pack, (virtual - 1 - own) * stages + stage, is_backward=True))
    if not trains:
        return forwards
    later = stages - stage - 1
    ahead = min(later if virtual == 1 else 2 * later + (virtual - 1) * stages, len(forwards))
    order = forwards[:ahead]
    for pair in zip(forwards[ahead:], backwards, strict=False):
        order += pair
    return order + backwards[len(forwards) - ahead :]
