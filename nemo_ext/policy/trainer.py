"""The driver's handle on the trainer ranks. It plans their work and holds no weights."""

import math
import shutil
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from nemo_ext.algorithms.batch import TrainingItem
from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.data.images import ImageResizer
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.writing import copy_side_files
from nemo_ext.packing.planner import Planner
from nemo_ext.policy.micro_batch import Distribution, MicroBatch, UpdateReport
from nemo_ext.trajectory import Trajectory


class Ranks(Protocol):
    """Calls a PolicyWorker method on every rank, and returns the results in rank order."""

    def call(self, method: str, *args: Any) -> list[Any]: ...

    def scatter(self, method: str, shares: Sequence[Any], share_of_rank: Sequence[int], *args: Any) -> list[Any]:
        """Each rank gets its share as the first argument."""


class Trainer:
    def __init__(self, ranks: Ranks, recipe: Recipe, layout: Layout, pretrained: Pretrained) -> None:
        self.ranks, self._recipe, self._pretrained = ranks, recipe, pretrained
        train = recipe.train
        self.planner = Planner(
            pretrained.family.positions, train.micro_batch_tokens, train.share_prefix, layout.data, layout.tensor
        )
        is_rl = recipe.algorithm.is_rl
        self.distribution = Distribution(recipe.rollout.temperature, pretrained.banned_ids) if is_rl else Distribution()
        self._data_ranks = [layout.data_rank(rank) for rank in range(layout.ranks)]
        self.skipped_updates = 0

    def logprobs(
        self,
        trajectories: Sequence[Trajectory],
        distribution: Distribution,
        groups: Sequence[int] | None = None,
        reference: bool = False,
    ) -> list[np.ndarray]:
        """The log-probs of each trajectory's targets."""
        if not trajectories:
            return []
        shares = self.planner.plan(trajectories, groups or range(len(trajectories)))
        results = self.ranks.scatter("logprobs", shares, self._data_ranks, distribution, reference)
        found = {}
        for data_rank, outputs in zip(self._data_ranks, results, strict=True):
            for pack, output in zip(shares[data_rank], outputs, strict=False):
                found.update(zip(pack.members, np.split(output.copy(), pack.target_counts.cumsum()), strict=False))
        return [found[index] for index in range(len(trajectories))]

    def train(self, mini_batches: Sequence[Sequence[TrainingItem]], lr: float) -> dict[str, float]:
        """One optimizer update on each mini-batch."""
        # The first update sees the rollout's own weights, so it needs no pass for the old log-probs.
        if self._recipe.algorithm.is_rl:
            later = [item for items in mini_batches[1:] for item in items]
            for item, logprobs in zip(later, self._score(later), strict=True):
                item.old_logprobs = logprobs
        if self._recipe.algorithm.kl_coef:
            every = [item for items in mini_batches for item in items]
            for item, logprobs in zip(every, self._score(every, reference=True), strict=True):
                item.reference_logprobs = logprobs

        updates, computed = [], 0
        for items in mini_batches:
            shares = self.micro_batches(items)
            computed += sum(len(batch.pack.token_ids) for share in shares for batch in share)
            updates.append(self.ranks.scatter("update", shares, self._data_ranks, self.distribution, lr))
        return self._summarize(updates) | {"train/lr": lr, "train/computed_tokens": computed}

    def micro_batches(self, items: Sequence[TrainingItem]) -> list[list[MicroBatch]]:
        shares = self.planner.plan([item.trajectory for item in items], [item.group for item in items])
        return [[MicroBatch.of(pack, items) for pack in packs] for packs in shares]

    def export(self, folder: Path) -> None:
        """The folder appears only once it is complete."""
        partial = folder.absolute().with_name(f"{folder.name}.partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        data, processor = self._recipe.data, self._pretrained.chat.tokenizer.image_processor
        resizer = processor and ImageResizer(processor, data.min_pixels, data.max_pixels)
        copy_side_files(self._pretrained.folder, partial, self._recipe.model.dtype, resizer)
        self.ranks.call("export", partial)
        partial.rename(folder)

    def _score(self, items: Sequence[TrainingItem], reference: bool = False) -> list[np.ndarray]:
        trajectories, groups = [item.trajectory for item in items], [item.group for item in items]
        return self.logprobs(trajectories, self.distribution, groups, reference)

    def _summarize(self, updates: list[list[UpdateReport]]) -> dict[str, float]:
        reports = [report for update in updates for report in update]
        norms = [update[0].grad_norm for update in updates]
        self.skipped_updates += sum(not math.isfinite(norm) for norm in norms)
        sums: Counter[str] = Counter()
        for report in reports:
            sums.update(report.token_sums)
        self.expert_load = load = np.sum([report.expert_load for report in reports], axis=0)
        targets = sum(report.targets for report in reports)
        return {f"train/{name}": total / targets for name, total in sums.items()} | {
            "train/loss": sum(report.loss for report in reports) / len(updates),
            "train/grad_norm": fmean(norms),
            "train/skipped_updates": self.skipped_updates,
            "moe/max_load": float((load.max(1) / load.mean(1)).max()),
            "moe/unused_experts": float((load == 0).mean()),
        }
