"""Computes the log-probs of trajectories on the trainer's or the teacher's ranks, without gradients."""

from collections.abc import Sequence

from nemo_ext.config.layout import Layout
from nemo_ext.packing.tree import Pack, PlannedPack
from nemo_ext.runtime.handles import Deferred, Team
from nemo_ext.trainer.micro_batch import Distribution, TargetScores
from nemo_ext.trainer.rank import Rank

type Plan = list[list[PlannedPack]]  # the micro-batches of each data-parallel rank


def score_packs(
    ranks: Team[Rank], layout: Layout, plan: Plan, distribution: Distribution, reference: bool = False
) -> list[TargetScores]:
    """Computes each trajectory's log-probs on the trainer's or the teacher's ranks, without gradients.

    `plan` holds each data-parallel rank's packed micro-batches. The results are in the order that the trajectories had
    before they were packed.
    """
    data_ranks: Sequence[int] = [layout.data_rank(rank) for rank in range(layout.ranks)]
    shares: list[list[Pack]] = [ranks.share(Deferred(_built, packs)) for packs in plan]
    results = ranks.scatter(Rank.logprobs, shares, data_ranks, distribution, reference)
    found: dict[int, TargetScores] = {}
    for data_rank, outputs in zip(data_ranks, results, strict=True):
        for pack, output in zip(plan[data_rank], outputs, strict=False):
            found.update(zip(pack.members, output.split(pack.target_counts), strict=False))
    return [found[index] for index in range(len(found))]


def _built(planned: Sequence[PlannedPack]) -> list[Pack]:
    return [each.pack for each in planned]
