"""The driver's handle on the trainer ranks. It plans their work and holds no weights."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, Protocol

import numpy as np

from nemo_ext.algorithms.batch import TrainingItem
from nemo_ext.algorithms.schedule import learning_rate
from nemo_ext.atomic import committed
from nemo_ext.config.layout import Layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.flops import Flops
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.writing import copy_side_files
from nemo_ext.packing.context import row_multiple
from nemo_ext.packing.planner import Planner
from nemo_ext.packing.tree import Pack
from nemo_ext.policy.divergence import Divergence
from nemo_ext.policy.micro_batch import Distribution, MicroBatch, UpdateReport
from nemo_ext.trajectory import Trajectory

type Plan = list[list[Pack]]  # for each data-parallel rank


class Ranks(Protocol):
    """Calls a PolicyWorker method on every rank, and returns the results in rank order."""

    def call(self, method: str, *args: Any) -> list[Any]: ...

    def scatter(self, method: str, shares: Sequence[Any], share_of_rank: Sequence[int], *args: Any) -> list[Any]:
        """Each rank gets its share as the first argument."""


class Trainer:
    def __init__(self, ranks: Ranks, recipe: Recipe, layout: Layout, pretrained: Pretrained) -> None:
        self.ranks, self._recipe, self._pretrained = ranks, recipe, pretrained
        train, multiple = recipe.train, row_multiple(layout.tensor, layout.context)
        self.planner = Planner(
            pretrained.family.positions, train.micro_batch_tokens, train.share_prefix, layout.data, multiple
        )
        self.flops = Flops(pretrained, recipe)
        is_rl = recipe.algorithm.is_rl
        self.distribution = Distribution(recipe.rollout.temperature, pretrained.banned_ids) if is_rl else Distribution()
        self._data_ranks = [layout.data_rank(rank) for rank in range(layout.ranks)]
        self.divergence = Divergence(recipe.faults.nonfinite_updates)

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
        return self._score(self.planner.plan(trajectories, groups or range(len(trajectories))), distribution, reference)

    def step(self, step: int, mini_batches: Sequence[Sequence[TrainingItem]]) -> dict[str, float]:
        run, settings = self._recipe.run, self._recipe.train
        trace = Path(run.dir).expanduser().absolute() / "profiles" if step == settings.profile_step else None
        return self.train(mini_batches, learning_rate(step, run.steps, settings), trace, step)

    def train(
        self, mini_batches: Sequence[Sequence[TrainingItem]], lr: float, trace: Path | None = None, step: int = 1
    ) -> dict[str, float]:
        """One optimizer update on each mini-batch."""
        algorithm, remembers = self._recipe.algorithm, self._recipe.remembers_images
        # Every pass runs the same packs, so an image comes back to the rank that has encoded it.
        plans = [self._plan(items) for items in mini_batches]
        if remembers:
            self.ranks.call("remember_images", True)
        for index, (items, plan) in enumerate(zip(mini_batches, plans, strict=True)):
            # The first update sees the step's starting weights, so it needs no pass for the old log-probs.
            if algorithm.is_rl and index and any(item.old_logprobs is None for item in items):
                for item, logprobs in zip(items, self._score(plan, self.distribution), strict=True):
                    item.old_logprobs = logprobs if item.old_logprobs is None else item.old_logprobs
            if algorithm.kl_coef:
                for item, logprobs in zip(items, self._score(plan, self.distribution, reference=True), strict=True):
                    item.reference_logprobs = logprobs

        updates, start = [], time.perf_counter()
        for index, (items, plan) in enumerate(zip(mini_batches, plans, strict=True), start=1):
            shares, file = self.micro_batches(items, plan), trace and trace / f"update-{index}"
            updates.append(self.ranks.scatter("update", shares, self._data_ranks, self.distribution, lr, file))
        seconds = time.perf_counter() - start
        if remembers and not self._recipe.model.keep_tower_output:
            self.ranks.call("remember_images", False)
        packs = [pack for plan in plans for share in plan for pack in share]
        self.divergence.record(step, [update[0].grad_norm for update in updates])
        return self._summarize(updates) | self._work(packs, seconds) | {"train/lr": lr}

    def peak_memory(self) -> dict[str, float]:
        """The fullest rank's peak in each phase since the last call: on its GPU, or else the process's."""
        peaks = self.ranks.call("peak_memory")
        return {f"memory/{phase}_gb": max(each[phase] for each in peaks) / 1e9 for phase in peaks[0]}

    def micro_batches(self, items: Sequence[TrainingItem], plan: Plan | None = None) -> list[list[MicroBatch]]:
        return [[MicroBatch.of(pack, items) for pack in packs] for packs in plan or self._plan(items)]

    def export(self, folder: Path) -> None:
        with committed(folder) as partial:
            self.write_side_files(partial)
            self.ranks.call("export", partial)

    def export_adapter(self, folder: Path) -> None:
        with committed(folder) as partial:
            self.ranks.call("export_adapter", partial)

    def write_side_files(self, folder: Path) -> None:
        resizer = self._pretrained.chat.resizer(self._recipe.data)
        copy_side_files(self._pretrained.folders, folder, self._recipe.model.dtype, resizer)

    def save(self, folder: Path) -> dict[Path, str]:
        """Returns the hashes of the ranks' files. Each hashes its own, while they are still in its node's memory."""
        self.ranks.call("save", folder)
        return {path: value for hashes in self.ranks.call("hash_written", folder) for path, value in hashes.items()}

    def hash_files(self, paths: Sequence[Path]) -> list[str]:
        """The ranks share the reading, which for a large checkpoint would take one machine an hour."""
        found = {path: value for hashes in self.ranks.call("hash_share", paths) for path, value in hashes.items()}
        return [found[path] for path in paths]

    def _plan(self, items: Sequence[TrainingItem]) -> Plan:
        return self.planner.plan([item.trajectory for item in items], [item.group for item in items])

    def _score(self, plan: Plan, distribution: Distribution, reference: bool = False) -> list[np.ndarray]:
        results = self.ranks.scatter("logprobs", plan, self._data_ranks, distribution, reference)
        found: dict[int, np.ndarray] = {}
        for data_rank, outputs in zip(self._data_ranks, results, strict=True):
            for pack, output in zip(plan[data_rank], outputs, strict=False):
                found.update(zip(pack.members, np.split(output.copy(), pack.target_counts.cumsum()), strict=False))
        return [found[index] for index in range(len(found))]

    def _work(self, packs: Sequence[Pack], seconds: float) -> dict[str, float]:
        tflop = sum(self.flops.update(pack) for pack in packs) / 1e12
        metrics = {"train/computed_tokens": sum(len(pack.token_ids) for pack in packs), "train/tflop": tflop}
        if self._recipe.cluster.has_gpus:
            metrics["performance/mfu"] = tflop / seconds / len(self._data_ranks) / self._recipe.cluster.gpu_tflops
        return metrics

    def _summarize(self, updates: list[list[UpdateReport]]) -> dict[str, float]:
        reports = [report for update in updates for report in update]
        norms = [update[0].grad_norm for update in updates]
        sums: Counter[str] = Counter()
        for report in reports:
            sums.update(report.token_sums)
        self.expert_load = load = np.sum([report.expert_load for report in reports], axis=0)
        targets = sum(report.targets for report in reports)
        metrics = {f"train/{name}": total / targets for name, total in sums.items()} | {
            "train/loss": sum(report.loss for report in reports) / len(updates),
            "train/grad_norm": fmean(norms),
            "train/skipped_updates": self.divergence.skipped,
        }
        if load.size:
            metrics["moe/max_load"] = float((load.max(1) / load.mean(1)).max())
            metrics["moe/unused_experts"] = float((load == 0).mean())
        return metrics
