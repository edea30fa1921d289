"""A run's trainer and its folder, wired together once for `nemo-ext train` and for `Learner`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_ext.config.schema import Recipe
from nemo_ext.rollout.source import Batch, Metrics
from nemo_ext.run.checkpoints.manager import CheckpointManager
from nemo_ext.run.monitor.dashboards import dashboards
from nemo_ext.run.monitor.metrics import Listener, Monitor
from nemo_ext.run.monitor.snapshots import Snapshots
from nemo_ext.run.workers import Workers
from nemo_ext.trainer.trainer import Trainer


@dataclass(frozen=True)
class Run:
    """Its methods block."""

    trainer: Trainer
    checkpoints: CheckpointManager
    monitor: Monitor
    snapshots: Snapshots
    resumed_step: int | None  # None if it starts afresh
    source_state: dict[str, Any] | None  # from that checkpoint, unless a Learner wrote it

    @property
    def step(self) -> int:
        """The last that has been trained."""
        return self.trainer.weight_version

    def update(self, step: int, batch: Batch) -> Metrics:
        """Trains on a step's groups, which the batch then no longer holds. The trainer must have its GPUs."""
        with self.monitor.timed("generation"):
            groups = batch.hand_over()
        with self.monitor.timed("policy_training"):
            metrics = self.trainer.step(step, self.trainer.algorithm.annotate(groups))
        self.snapshots.take(step, groups, self.trainer.expert_load)
        return metrics | batch.metrics  # whose entropy covers all answers, where the trainer's is of those it saw


@contextmanager
def open_run(
    recipe: Recipe,
    workers: Workers,
    identity: dict[str, Any],
    rows: int | None = None,
    listeners: Sequence[Listener] = (),
) -> Iterator[Run]:
    """From the folder's newest checkpoint, if it has one. `rows` is the size of the data, if the run reads any."""
    folder, trainer = Path(recipe.run.dir).expanduser(), workers.trainer
    checkpoints = CheckpointManager(folder, recipe.checkpoint, recipe.model, identity, trainer, rows)
    step, source_state = checkpoints.resume()
    with checkpoints, dashboards(folder, recipe) as boards:
        monitor = Monitor(folder, workers.layout.ranks, [*boards, *listeners])
        monitor.rewind(step)
        snapshots = Snapshots(folder, recipe.monitor, recipe.run.steps, trainer.algorithm, workers.model.chat.tokenizer)
        snapshots.rewind(step)
        yield Run(trainer, checkpoints, monitor, snapshots, step, source_state)
