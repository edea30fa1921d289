"""Opens a run folder: resumes from its checkpoint, and sets up its metrics. `nemo-ext train` and `Learner` share it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_ext.config.rollout import Rollout
from nemo_ext.config.schema import Recipe
from nemo_ext.rollout.agreement import GapCheck
from nemo_ext.run.checkpoints.manager import CheckpointManager
from nemo_ext.run.monitor.alarms.watch import RunAlarms
from nemo_ext.run.monitor.dashboards import dashboards
from nemo_ext.run.monitor.metrics import Listener, Monitor
from nemo_ext.run.monitor.snapshots import Snapshots
from nemo_ext.run.workers import Workers
from nemo_ext.trainer.status import TrainerStatus


@dataclass(frozen=True)
class Run:
    """The objects that last for a whole training run: its folder, checkpoints, metrics and the trainer's status."""

    folder: Path
    rollout: Rollout  # the recipe's `rollout` section
    trainer: TrainerStatus
    checkpoints: CheckpointManager
    monitor: Monitor  # collects and writes each step's metrics
    alarms: RunAlarms  # watches those metrics for signs that the run has gone wrong
    snapshots: Snapshots  # stores sample answers for the report
    gap_check: GapCheck  # compares the sampler's log-probs with the trainer's, once
    resumed_step: int | None  # the step of the checkpoint that was loaded, or None if the run starts afresh
    source_state: dict[str, Any] | None  # the source's state in that checkpoint; None if a Learner wrote it

    @property
    def step(self) -> int:
        """The number of the last step that has been trained, or 0 before the first."""
        return self.trainer.weight_version


@contextmanager
def open_run(
    recipe: Recipe,
    workers: Workers,
    identity: dict[str, Any],
    rows: int | None = None,
    listeners: Sequence[Listener] = (),
) -> Iterator[Run]:
    """Opens the recipe's run folder for the `with` block, and loads its newest checkpoint, if any, into the trainer.

    A checkpoint must have been written with the same `identity`, the settings that may not change at a resume: see
    `run_identity`. Metrics, alarms and samples of steps after the checkpoint are deleted. `rows` is the number of rows
    in the training data, if the run reads any. Each of the `listeners` is called with every step's metrics.
    """
    folder, trainer = Path(recipe.run.dir).expanduser(), workers.trainer
    checkpoints = CheckpointManager(folder, recipe.checkpoint, recipe.model, identity, trainer, rows)
    step, source_state = checkpoints.resume(trainer)
    with checkpoints, dashboards(folder, recipe) as boards:
        ranks = workers.layout.ranks
        gpus = recipe.cluster.nodes * recipe.cluster.gpus_per_node
        monitor = Monitor(folder, ranks, [*boards, *listeners], engine_devices=max(gpus - ranks, 0))
        monitor.rewind(step)
        alarms = RunAlarms(folder, recipe.monitor.stop_on_alarms, step)
        snapshots = Snapshots(folder, recipe.monitor, recipe.run.steps, workers.model.chat.tokenizer)
        snapshots.rewind(step)
        gap_check = GapCheck(recipe.rollout.max_logprob_gap, recipe.model.dtype)
        yield Run(
            folder, recipe.rollout, trainer, checkpoints, monitor, alarms, snapshots, gap_check, step, source_state
        )
