"""Simulates Megatron's one-forward-one-backward (1F1B) pipeline schedule, to estimate its time with the bubbles."""

import numpy as np


def pipeline_seconds(forward: np.ndarray, backward: np.ndarray | None, stages: int) -> float:
    """Simulates the one-forward-one-backward pipeline schedule, and returns the seconds until its last pass ends.

    `forward` and `backward` give each pass's seconds, with shape [micro-batches, chunks]. A chunk is a consecutive
    range of layers. With virtual stages there are more chunks than `stages`. If `backward` is None, only forward passes
    run.
    """
    packs, chunks = forward.shape
    if stages == 1:
        return float(forward.sum() + (0 if backward is None else backward.sum()))
    # A micro-batch's row lists its passes in the order that it needs them: forward through the chunks, and then back.
    costs = (forward if backward is None else np.hstack([forward, backward[:, ::-1]])).tolist()
    waiting = [_order(stage, stages, packs, chunks // stages, backward is not None)[::-1] for stage in range(stages)]
    passes_done, ready_at, clocks = [0] * packs, [0.0] * packs, [0.0] * stages
    while left := sum(map(len, waiting)):
        for stage, passes in enumerate(waiting):
            while passes and passes_done[passes[-1][0]] == passes[-1][1]:
                pack, place = passes.pop()
                ready_at[pack] = clocks[stage] = max(clocks[stage], ready_at[pack]) + costs[pack][place]
                passes_done[pack] += 1
        assert sum(map(len, waiting)) < left, "the schedule waits for itself"
    return max(clocks)


def _order(stage: int, stages: int, packs: int, virtual: int, trains: bool) -> list[tuple[int, int]]:
    """Returns the forward and backward passes of one pipeline stage in the order of the 1F1B schedule.

    A pass is given as its micro-batch, and its place among that micro-batch's passes on all stages. Micro-batches are
    taken `stages` at a time. They go forward through each of the stage's chunks of layers in turn, and backward through
    those chunks in reverse.
    """
    turns = [
        (pack, own)
        for first in range(0, packs, stages)
        for own in range(virtual)
        for pack in range(first, min(first + stages, packs))
    ]
    forwards = [(pack, own * stages + stage) for pack, own in turns]
    if not trains:
        return forwards
    later = stages - stage - 1
    backwards = [(pack, (virtual + own) * stages + later) for pack, own in turns]
    ahead = min(later if virtual == 1 else 2 * later + (virtual - 1) * stages, len(forwards))
    order = forwards[:ahead]
    for pair in zip(forwards[ahead:], backwards, strict=False):
        order += pair
    return order + backwards[len(forwards) - ahead :]
