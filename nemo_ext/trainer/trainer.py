"""The driver's handle on the trainer's processes (ranks). It plans their work, and holds no weights itself."""

import math
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from statistics import fmean

import numpy as np

from nemo_ext.algorithms.batch import MiniBatch, TrainingItem
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.algorithms.schedule import learning_rate
from nemo_ext.config.component_settings import TrainerSettings
from nemo_ext.config.layout import Layout
from nemo_ext.core.errors import DiskFull, RunError
from nemo_ext.core.token_columns import OLD_LOGPROBS, REFERENCE_LOGPROBS
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.models.flops import FlopCounter
from nemo_ext.models.lora import AdapterTable
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.writing import copy_side_files
from nemo_ext.packing.planner import Planner
from nemo_ext.packing.tree import PlannedPack
from nemo_ext.runtime.handles import Team, computed
from nemo_ext.system.atomic import atomic_folder
from nemo_ext.trainer.divergence import DivergenceTracker
from nemo_ext.trainer.micro_batch import Distribution, MicroBatch, UpdateReport, deferred_micro_batches
from nemo_ext.trainer.rank import Rank
from nemo_ext.trainer.saving import PendingSave
from nemo_ext.trainer.scoring import Plan, score_packs
from nemo_ext.trainer.storage import checkpoint_bytes, export_bytes, storage_seconds
from nemo_ext.trainer.teacher import TeacherRanks

_WEIGHT_CHECK_ANSWERS = 8  # the number of answers on which `check_weights` computes a gradient


class Trainer:
    """The driver's interface for training, scoring, saving and exporting the model that the trainer's ranks hold.

    It packs trajectories into micro-batches, sends them to the ranks, and combines the results. Its methods block until
    every rank has answered.
    """

    def __init__(self, ranks: Team[Rank], settings: TrainerSettings, layout: Layout, pretrained: Pretrained) -> None:
        self.ranks, self._settings, self._pretrained = ranks, settings, pretrained
        self.algorithm = algorithm_for(settings.algorithm, settings.max_new_tokens, settings.teacher)
        self.teacher: TeacherRanks | None = None
        self._layout = layout
        self.weight_version = 0  # the number of steps that the weights have been trained for
        self.planner = Planner.for_trainer(pretrained.family.positions, settings.train, layout)
        self.planner = replace(self.planner, keeps_groups=settings.algorithm.uses_preference_pairs)
        self.flops = FlopCounter(pretrained, settings.model.frozen, settings.caches_tower_output)
        is_rl = settings.algorithm.is_rl
        self.distribution = Distribution(settings.temperature, pretrained.banned_ids) if is_rl else Distribution()
        self._data_ranks = [layout.data_rank(rank) for rank in range(layout.ranks)]
        self.divergence = DivergenceTracker(settings.faults.nonfinite_updates)
        self._saving: PendingSave | None = None
        self._recent_answers: MiniBatch = []  # a few recently trained answers, kept for `check_weights`

    def logprobs(
        self,
        trajectories: Sequence[Trajectory],
        distribution: Distribution,
        groups: Sequence[int] | None = None,
        reference: bool = False,
    ) -> list[np.ndarray]:
        """Returns the log-probs of each trajectory's target tokens, from a forward pass without gradients.

        `groups` gives each trajectory's group, so that answers to one prompt can be packed together. With `reference`,
        the weights that training started from are used.
        """
        if not trajectories:
            return []
        plan = self.planner.assign(trajectories, groups or range(len(trajectories)))
        return self._score(plan, distribution, reference)

    def step(self, step: int, mini_batches: Sequence[MiniBatch], last_step: int | None = None) -> dict[str, float]:
        """Runs one training step at its scheduled learning rate, and returns the step's metrics.

        Each mini-batch gets one optimizer update. Afterwards `weight_version` equals `step`. The rate decays towards
        `last_step`, which is `run.steps` unless the run is expected to end earlier.
        """
        run, train = self._settings.run, self._settings.train
        trace = Path(run.dir).expanduser().absolute() / "profiles" if step == train.profile_step else None
        metrics = self.train(mini_batches, learning_rate(step, last_step or run.steps, train), trace, step)
        self.weight_version = step
        return metrics

    def train(
        self, mini_batches: Sequence[MiniBatch], lr: float, trace: Path | None = None, step: int = 1
    ) -> dict[str, float]:
        """Applies one optimizer update for each mini-batch at the learning rate `lr`, and returns the metrics.

        Before the first update, it computes the teacher's log-probs, and the old-policy and reference log-probs that
        the loss needs and the items lack. With `trace`, each update is profiled into that folder.
        """
        remembers = self._settings.caches_tower_output
        if remembers:
            self.ranks.call(Rank.set_tower_cache, True)

        @cache  # every pass uses the same packs, so each image returns to the rank that has cached its features
        def plan_of(index: int) -> Plan:
            return self._plan(mini_batches[index])

        def shares_of(index: int) -> list[list[MicroBatch]]:
            """Returns a mini-batch's micro-batches for each data-parallel rank, ready to be sent to the ranks."""
            return [self.ranks.share(deferred_micro_batches(own, mini_batches[index])) for own in plan_of(index)]

        indices, passes = range(len(mini_batches)), self._passes_before_the_updates(mini_batches)
        # A background thread prepares the ranks' next inputs while they work on the current ones.
        with ThreadPoolExecutor(1) as ahead:
            plans = [ahead.submit(plan_of, index) for index, _ in passes]
            ahead.submit(plan_of, 0)
            if self.teacher:
                self.teacher.annotate([item for items in mini_batches for item in items], self.distribution.banned_ids)
            for (index, column), plan in zip(passes, plans, strict=True):
                self._fill(column, mini_batches[index], plan.result())
            prepared = [ahead.submit(shares_of, index) for index in indices]
            if self._saving and self._settings.train.optimizer_offload:
                with suppress(DiskFull):  # whoever saves the checkpoint reports that
                    self._saving.hashes()  # wait for the save, which reads offloaded optimizer state without a copy
            updates, seconds = [], 0.0
            for index in indices:
                shares, file = prepared.pop(0).result(), trace and trace / f"update-{index + 1}"
                start = time.perf_counter()
                updates.append(self.ranks.scatter(Rank.update, shares, self._data_ranks, self.distribution, lr, file))
                seconds += time.perf_counter() - start
        if remembers and not self._settings.model.keep_tower_output:
            self.ranks.call(Rank.set_tower_cache, False)
        packs = [pack for index in indices for share in plan_of(index) for pack in share]
        self.divergence.record(step, [update[0].grad_norm for update in updates])
        # After a skipped update, keep the earlier answers. They once gave a finite gradient, so they can distinguish
        # broken weights from a bad batch.
        if not (self.divergence.consecutive_skips and self._recent_answers):
            self._recent_answers = mini_batches[-1][:_WEIGHT_CHECK_ANSWERS]
        return self._summarize(updates) | self._compute_metrics(packs, seconds) | {"train/lr": lr}

    def check_weights(self) -> None:
        """Checks that the current weights give a finite gradient, and raises RunError if they do not.

        It runs a backward pass on a few recently trained answers. Call it after a run's last step or before an export,
        where no later update would reveal broken weights. It does nothing if there has been no update since the last
        check.
        """
        if not self._recent_answers:
            return
        shares = self.micro_batches(self._recent_answers)
        if not math.isfinite(self.ranks.scatter(Rank.gradient_norm, shares, self._data_ranks, self.distribution)[0]):
            raise RunError(
                f"the run has diverged by step {self.weight_version}: its weights give a gradient that is not finite, "
                "so they were neither saved nor exported. A lower train.lr may help; earlier checkpoints are kept"
            )
        self._recent_answers = []

    def peak_memory(self) -> dict[str, float]:
        """Returns the highest peak memory of any rank in each phase since the last call, as metrics in GB.

        It is GPU memory, or the process's resident memory if there is no GPU.
        """
        peaks = self.ranks.call(Rank.peak_memory)
        return {f"memory/{phase}_gb": max(each[phase] for each in peaks) / 1e9 for phase in peaks[0]}

    def micro_batches(self, items: Sequence[TrainingItem], plan: Plan | None = None) -> list[list[MicroBatch]]:
        """Packs trajectories and their per-token loss inputs into a list of micro-batches for each data-parallel rank.

        `plan` is the items' packing, if that has already been computed.
        """
        return [computed(deferred_micro_batches(own, items)) for own in plan or self._plan(items)]

    def export(self, folder: Path) -> None:
        """Writes the current weights as a Hugging Face model folder, which appears only once it is complete.

        Raises RunError instead if the weights give a gradient that is not finite.
        """
        self.check_weights()
        with atomic_folder(folder, export_bytes(self._pretrained, self._settings.model.dtype_bytes)) as partial:
            self.write_side_files(partial)
            self.ranks.call(Rank.export, partial)

    def export_adapter(self, folder: Path) -> None:
        """Writes the LoRA adapters as a PEFT adapter folder, which appears only once it is complete."""
        model = self._settings.model
        needed = export_bytes(AdapterTable(self._pretrained, model.lora), model.dtype_bytes)
        with atomic_folder(folder, needed) as partial:
            self.ranks.call(Rank.export_adapter, partial)

    def write_side_files(self, folder: Path) -> None:
        """Writes all of a Hugging Face model folder except its weights: the config, tokenizer and processor."""
        resizer = self._pretrained.chat.resizer(self._settings.data)
        copy_side_files(self._pretrained.folders, folder, self._settings.model.dtype, resizer)

    def checkpoint_bytes(self) -> int:
        """Returns the expected size in bytes of a checkpoint's tensors."""
        return checkpoint_bytes(self._settings.model, self._pretrained, self._settings.trains_mtp)

    def start_saving(self, folder: Path, in_background: bool) -> PendingSave:
        """Starts writing the weights and the optimizer's state to a checkpoint, and returns a handle to wait on.

        It returns once training may continue. With `in_background`, that is before the files are written. The previous
        save must have finished.
        """
        settings = self._settings
        self.ranks.call(Rank.start_saving, folder, in_background)
        allowed = storage_seconds(settings.model, settings.cluster, self._pretrained)
        self._saving = PendingSave(self.ranks, allowed + 60 * settings.faults.timeout_minutes)
        return self._saving

    def load(self, folder: Path, weight_version: int) -> None:
        """Loads the weights and the optimizer's state from a checkpoint, and sets `weight_version`."""
        self.ranks.call(Rank.load, folder)
        self.weight_version = weight_version

    def hash_files(self, paths: Sequence[Path]) -> list[str]:
        """Returns the checksum of each file, in order.

        The ranks divide the files between them, since reading a large checkpoint would take one machine an hour.
        """
        found = {path: value for hashes in self.ranks.call(Rank.hash_share, paths) for path, value in hashes.items()}
        return [found[path] for path in paths]

    def _passes_before_the_updates(self, mini_batches: Sequence[MiniBatch]) -> list[tuple[int, str]]:
        """Lists the extra forward passes that a step needs before its first update, as (mini-batch index, column).

        A column names a kind of per-token log-probs: the old policy's or the reference model's. There is a pass for
        each that the algorithm needs and some trajectory of the mini-batch lacks.
        """
        passes = []
        for index, items in enumerate(mini_batches):
            for column in self.algorithm.needs(index):
                if not all(column in item.columns for item in items):
                    passes.append((index, column))
        return passes

    def _fill(self, column: str, items: MiniBatch, plan: Plan) -> None:
        """Computes a mini-batch's old-policy or reference log-probs, and stores them in the items that lack them."""
        is_reference = {OLD_LOGPROBS: False, REFERENCE_LOGPROBS: True}[column]
        for item, logprobs in zip(items, self._score(plan, self.distribution, is_reference), strict=True):
            item.columns.setdefault(column, logprobs)

    def _plan(self, items: Sequence[TrainingItem]) -> Plan:
        """Assigns the items' trajectories to micro-batches, and divides those between the data-parallel ranks."""
        return self.planner.assign([item.trajectory for item in items], [item.group for item in items])

    def _score(self, plan: Plan, distribution: Distribution, reference: bool = False) -> list[np.ndarray]:
        """Returns the log-probs of each trajectory's tokens that carry loss, under the policy or the reference model.

        `plan` holds the trajectories, packed into micro-batches for each data-parallel rank.
        """
        if reference:
            # The reference model uses its own routers. Replaying the policy's routing would hide how far it has moved.
            plan = [[pack.without_routes() for pack in packs] for packs in plan]
        return [each.logprobs for each in score_packs(self.ranks, self._layout, plan, distribution, reference)]

    def _compute_metrics(self, packs: Sequence[PlannedPack], seconds: float) -> dict[str, float]:
        """Returns metrics of the compute spent on these micro-batches in `seconds`: tokens, TFLOP and GPU MFU."""
        tflop = sum(self.flops.update(pack) for pack in packs) / 1e12
        metrics = {"train/computed_tokens": sum(pack.length for pack in packs), "train/tflop": tflop}
        if self._settings.cluster.has_gpus:
            metrics["performance/mfu"] = tflop / seconds / len(self._data_ranks) / self._settings.cluster.gpu_tflops
        return metrics

    def _summarize(self, updates: list[list[UpdateReport]]) -> dict[str, float]:
        """Combines every rank's results from each optimizer update into the step's metrics.

        It also stores the number of tokens routed to each expert, as `expert_load`.
        """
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
