"""The driver's handle on the trainer ranks. It plans their work and holds no weights."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

from nemo_ext.algorithms.batch import MiniBatch, TrainingItem
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.algorithms.schedule import learning_rate
from nemo_ext.config.layout import Layout
from nemo_ext.config.parts import TrainerSettings
from nemo_ext.core.errors import RunError
from nemo_ext.core.token_columns import OLD_LOGPROBS, REFERENCE_LOGPROBS
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.models.flops import FlopCounter
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.writing import copy_side_files
from nemo_ext.packing.planner import Planner
from nemo_ext.packing.tree import Pack
from nemo_ext.runtime.handles import Team
from nemo_ext.system.atomic import atomic_folder
from nemo_ext.trainer.divergence import Divergence
from nemo_ext.trainer.micro_batch import Distribution, MicroBatch, UpdateReport
from nemo_ext.trainer.rank import Rank
from nemo_ext.trainer.saving import PendingSave
from nemo_ext.trainer.scoring import Plan, score_packs
from nemo_ext.trainer.storage import storage_seconds
from nemo_ext.trainer.teacher import TeacherRanks

_TRIED_ANSWERS = 8


class Trainer:
    """Its methods block until every rank has answered."""

    def __init__(self, ranks: Team[Rank], settings: TrainerSettings, layout: Layout, pretrained: Pretrained) -> None:
        self.ranks, self._settings, self._pretrained = ranks, settings, pretrained
        self.algorithm = algorithm_for(settings.algorithm, settings.max_new_tokens, settings.teacher)
        self.teacher: TeacherRanks | None = None
        self._layout = layout
        self.weight_version = 0  # the steps that the weights have been trained for
        self.planner = Planner.for_trainer(pretrained.family.positions, settings.train, layout)
        self.planner = replace(self.planner, keeps_groups=settings.algorithm.takes_pairs)
        self.flops = FlopCounter(pretrained, settings.model.frozen, settings.remembers_images)
        is_rl = settings.algorithm.is_rl
        self.distribution = Distribution(settings.temperature, pretrained.banned_ids) if is_rl else Distribution()
        self._data_ranks = [layout.data_rank(rank) for rank in range(layout.ranks)]
        self.divergence = Divergence(settings.faults.nonfinite_updates)
        self._saving: PendingSave | None = None
        self._trial: MiniBatch = []  # a few answers of the last update, until they have tried its weights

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

    def step(self, step: int, mini_batches: Sequence[MiniBatch]) -> dict[str, float]:
        """Trains at this step's learning rate. Afterwards the weights' version is the step."""
        run, train = self._settings.run, self._settings.train
        trace = Path(run.dir).expanduser().absolute() / "profiles" if step == train.profile_step else None
        metrics = self.train(mini_batches, learning_rate(step, run.steps, train), trace, step)
        self.weight_version = step
        return metrics

    def train(
        self, mini_batches: Sequence[MiniBatch], lr: float, trace: Path | None = None, step: int = 1
    ) -> dict[str, float]:
        """One optimizer update on each mini-batch."""
        remembers = self._settings.remembers_images
        if remembers:
            self.ranks.call(Rank.remember_images, True)

        @cache  # every pass runs the same packs, so an image comes back to the rank that has encoded it
        def plan_of(index: int) -> Plan:
            return self._plan(mini_batches[index])

        def shares_of(index: int) -> list[list[MicroBatch]]:
            return [self.ranks.share(own) for own in self.micro_batches(mini_batches[index], plan_of(index))]

        indices, passes = range(len(mini_batches)), self._passes_before_the_updates(mini_batches)
        # This thread prepares the ranks' next work while they do the present.
        with ThreadPoolExecutor(1) as ahead:
            plans = [ahead.submit(plan_of, index) for index, _ in passes]
            ahead.submit(plan_of, 0)
            if self.teacher:
                self.teacher.annotate([item for items in mini_batches for item in items], self.distribution.banned_ids)
            for (index, column), plan in zip(passes, plans, strict=True):
                self._fill(column, mini_batches[index], plan.result())
            prepared = [ahead.submit(shares_of, index) for index in indices]
            if self._saving and self._settings.train.optimizer_offload:
                self._saving.hashes()  # that state is being written from where it is
            updates, seconds = [], 0.0
            for index in indices:
                shares, file = prepared.pop(0).result(), trace and trace / f"update-{index + 1}"
                start = time.perf_counter()
                updates.append(self.ranks.scatter(Rank.update, shares, self._data_ranks, self.distribution, lr, file))
                seconds += time.perf_counter() - start
        if remembers and not self._settings.model.keep_tower_output:
            self.ranks.call(Rank.remember_images, False)
        packs = [pack for index in indices for share in plan_of(index) for pack in share]
        self.divergence.record(step, [update[0].grad_norm for update in updates])
        # Answers that once gave a finite gradient tell broken weights from a bad batch, so a skip keeps the last such.
        if not (self.divergence.in_a_row and self._trial):
            self._trial = mini_batches[-1][:_TRIED_ANSWERS]
        return self._summarize(updates) | self._work(packs, seconds) | {"train/lr": lr}

    def try_the_weights(self) -> None:
        """Raises RunError if the weights give no finite gradient. For where no later update would show that."""
        if not self._trial:
            return
        shares = self.micro_batches(self._trial)
        if not math.isfinite(self.ranks.scatter(Rank.gradient_norm, shares, self._data_ranks, self.distribution)[0]):
            raise RunError(
                f"the run has diverged by step {self.weight_version}: its weights give a gradient that is not finite, "
                "so they were neither saved nor exported. A lower train.lr may help; earlier checkpoints are kept"
            )
        self._trial = []

    def peak_memory(self) -> dict[str, float]:
        """The fullest rank's peak in each phase since the last call: on its GPU, or else the process's."""
        peaks = self.ranks.call(Rank.peak_memory)
        return {f"memory/{phase}_gb": max(each[phase] for each in peaks) / 1e9 for phase in peaks[0]}

    def micro_batches(self, items: Sequence[TrainingItem], plan: Plan | None = None) -> list[list[MicroBatch]]:
        """Those of each data-parallel rank."""
        return [[MicroBatch.of(pack, items) for pack in packs] for packs in plan or self._plan(items)]

    def export(self, folder: Path) -> None:
        """Writes a Hugging Face model. The folder appears only once it is whole."""
        self.try_the_weights()
        with atomic_folder(folder) as partial:
            self.write_side_files(partial)
            self.ranks.call(Rank.export, partial)

    def export_adapter(self, folder: Path) -> None:
        """Writes a PEFT adapter, likewise."""
        with atomic_folder(folder) as partial:
            self.ranks.call(Rank.export_adapter, partial)

    def write_side_files(self, folder: Path) -> None:
        """All of a model's folder but its weights."""
        resizer = self._pretrained.chat.resizer(self._settings.data)
        copy_side_files(self._pretrained.folders, folder, self._settings.model.dtype, resizer)

    def start_saving(self, folder: Path, in_background: bool) -> PendingSave:
        """Returns once the weights are free to change. The save before must have ended."""
        settings = self._settings
        self.ranks.call(Rank.start_saving, folder, in_background)
        allowed = storage_seconds(settings.model, settings.cluster, self._pretrained)
        self._saving = PendingSave(self.ranks, allowed + 60 * settings.faults.timeout_minutes)
        return self._saving

    def load(self, folder: Path, weight_version: int) -> None:
        """Reads what `start_saving` wrote."""
        self.ranks.call(Rank.load, folder)
        self.weight_version = weight_version

    def hash_files(self, paths: Sequence[Path]) -> list[str]:
        """The ranks share the reading, which for a large checkpoint would take one machine an hour."""
        found = {path: value for hashes in self.ranks.call(Rank.hash_share, paths) for path, value in hashes.items()}
        return [found[path] for path in paths]

    def _passes_before_the_updates(self, mini_batches: Sequence[MiniBatch]) -> list[tuple[int, str]]:
        """Each mini-batch's number with each column that the algorithm needs, and that its items lack."""
        passes = []
        for index, items in enumerate(mini_batches):
            for column in self.algorithm.needs(index):
                if not all(column in item.columns for item in items):
                    passes.append((index, column))
        return passes

    def _fill(self, column: str, items: MiniBatch, plan: Plan) -> None:
        """Computes a column for the items that did not come with it."""
        is_reference = {OLD_LOGPROBS: False, REFERENCE_LOGPROBS: True}[column]
        for item, logprobs in zip(items, self._score(plan, self.distribution, is_reference), strict=True):
            item.columns.setdefault(column, logprobs)

    def _plan(self, items: Sequence[TrainingItem]) -> Plan:
        return self.planner.plan([item.trajectory for item in items], [item.group for item in items])

    def _score(self, plan: Plan, distribution: Distribution, reference: bool = False) -> list[np.ndarray]:
        if reference:  # it has routers of its own, and the policy's routes would hide how far those have moved
            plan = [[replace(pack, routes=None) for pack in packs] for packs in plan]
        return [each.logprobs for each in score_packs(self.ranks, self._layout, plan, distribution, reference)]

    def _work(self, packs: Sequence[Pack], seconds: float) -> dict[str, float]:
        tflop = sum(self.flops.update(pack) for pack in packs) / 1e12
        metrics = {"train/computed_tokens": sum(len(pack.token_ids) for pack in packs), "train/tflop": tflop}
        if self._settings.cluster.has_gpus:
            metrics["performance/mfu"] = tflop / seconds / len(self._data_ranks) / self._settings.cluster.gpu_tflops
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
