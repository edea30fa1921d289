"""Trains a recipe, from its run folder's checkpoint if there is one, and leaves the final model there."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

import ray

from nemo_ext import stopping
from nemo_ext.checkpoints.keeper import DATA_IDENTITY, Keeper, resumable_state
from nemo_ext.checkpoints.lock import locked
from nemo_ext.checkpoints.run_folder import (
    finished_at,
    mark_finished,
    record_recipe,
    require_no_foreign_files,
    retire_exports,
)
from nemo_ext.cluster.placement import Workers, start_workers
from nemo_ext.cluster.sampler import Sampler
from nemo_ext.config.data import Sources
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Dataset, Example
from nemo_ext.data.stream import Stream
from nemo_ext.errors import Suspended, UserError, WorkerFailure
from nemo_ext.experience.answering import Answerer
from nemo_ext.experience.demonstrations import Demonstrations
from nemo_ext.experience.recorded import RecordedGroups, Replay
from nemo_ext.experience.rollouts import GroupRollouts
from nemo_ext.experience.single_stream import SingleStream
from nemo_ext.experience.source import Experience
from nemo_ext.jobs.setup import open_data, open_model, require_a_gradient, run_identity
from nemo_ext.loop import run_loop
from nemo_ext.monitor.dashboards import dashboards
from nemo_ext.monitor.metrics import Listener, Monitor
from nemo_ext.monitor.progress import progress_bar
from nemo_ext.monitor.snapshots import Snapshots
from nemo_ext.policy.trainer import Trainer
from nemo_ext.rewards.pool import Rewards
from nemo_ext.rollout.playing import Player

log = logging.getLogger(__name__)


class Training:
    """Constructing it checks the model, layout, data and rewards. Nothing starts until `run`."""

    def __init__(self, recipe: Recipe, check_packages: bool = True) -> None:
        self._as_given, self.folder = recipe, Path(recipe.run.dir).expanduser()
        if not (recipe.data.train or recipe.data.trajectories):
            raise UserError("data.train is required")
        require_a_gradient(recipe)
        self.recipe, self.model, self.layout = open_model(recipe, check_packages)
        self._rewards = Rewards(recipe) if recipe.engine else None
        self._player = Player(recipe)
        self.listeners: list[Listener] = []
        self.held_out: list[Example] = []
        if recipe.data.trajectories:
            self._recorded = RecordedGroups(recipe.data.trajectories, recipe, self.model)
            self.inputs, rows, fingerprint = self._recorded.files, len(self._recorded), self._recorded.fingerprint()
        else:
            self._dataset = self.open_data(recipe.data.train or "")
            self.inputs = [*self._dataset.rows.files(), *self._dataset.check_first_rows()]
            rows, fingerprint = len(self._dataset), self._dataset.rows.fingerprint()
            if recipe.data.validation:
                validation = self.open_data(recipe.data.validation)
                self.inputs += [*validation.rows.files(), *validation.check_first_rows()]
                self.held_out = validation.first_examples(recipe.validation.max_rows)
        self._rows, self._most_rows = rows, (recipe.run.epochs or math.inf) * rows
        if recipe.run.epochs:
            steps = math.ceil(self._most_rows / recipe.algorithm.prompts_per_step)
            self.recipe = self.recipe.changed("run", steps=min(steps, recipe.run.steps))
        data_key = DATA_IDENTITY + ("trajectories" if recipe.data.trajectories else "train")
        self._identity = run_identity(self.recipe, self.model) | {data_key: fingerprint}
        require_no_foreign_files(self.folder)
        if not resumable_state(self.folder, self._identity, rows) and (self.folder / "hf").exists():
            raise UserError(f"{self.folder} holds a model, but no checkpoint to go on from; choose another run.dir")

    def open_data(self, sources: Sources) -> Dataset:
        return open_data(sources, self.recipe, self.model, self._rewards)

    def run(self, then: Callable[[Experience], Any] = lambda experience: None) -> Any:
        """`then` gets the trained policy before the workers end, and its result is returned."""
        recipe = self.recipe
        with stopping.listening(), locked(self.folder):
            if self._has_finished():
                return None
            if recipe.engine:
                self._player.toolbox.check()
            record_recipe(self.folder, self._as_given)
            log.info(
                "Starting %s on %d trainer ranks (%s)", recipe.algorithm.name.upper(), self.layout.ranks, self.layout
            )
            try:
                return self._with_restarts(then)
            except (WorkerFailure, ray.exceptions.RayError, ConnectionError) as failure:
                if not stopping.is_requested():
                    raise
                # A pre-emption often reaches the workers too.
                raise Suspended(
                    f"Stopped as asked, but without saving: {failure}. "
                    "The same command continues the run from its last checkpoint."
                ) from None

    def _is_last(self, step: int, rows_drawn: int) -> bool:
        return step >= self.recipe.run.steps or rows_drawn >= self._most_rows

    def _has_finished(self) -> bool:
        """Raises for a run that is past its end without having finished."""
        found = resumable_state(self.folder, self._identity, self._rows)
        step, exported, steps = found[1].step if found else 0, finished_at(self.folder), self.recipe.run.steps
        rows_drawn = found[1].parts.get("experience", {}).get("rows_drawn", 0) if found else 0
        if exported is not None and exported >= step and self._is_last(exported, rows_drawn):
            key = "run.steps" if exported >= self._as_given.run.steps else "run.epochs"
            log.info(
                "%s has finished, at step %d; raise %s to go on. The model is in %s",
                self.folder,
                exported,
                key,
                self.folder / "hf",
            )
            return True
        if step > steps:
            raise UserError(
                f"{self.folder} is at step {step} already, and this recipe ends at step {steps}. Raise run.steps or "
                "run.epochs, or take a model from it with `nemo-ext export`"
            )
        return False

    def _with_restarts(self, then: Callable[[Experience], Any]) -> Any:
        for restarts_left in range(self.recipe.faults.restarts, -1, -1):
            # A failure to start is not retried: it would only happen again.
            with (
                start_workers(self.recipe, self.layout, self.folder / "logs", trains=True) as workers,
                self._rewards or nullcontext(),
                stopping.deferring(),
            ):
                stopping.stop_if_signalled()
                try:
                    return then(self._attempt(workers))
                except WorkerFailure as failure:
                    if not restarts_left or stopping.is_requested():
                        raise
                    log.warning("%s. Restarting from the last checkpoint.", failure)

    def _experience(self, workers: Workers, trainer: Trainer) -> Experience:
        recipe = self.recipe
        if recipe.data.trajectories:
            return Replay(recipe, self._recorded, trainer)
        stream = Stream(self._dataset, recipe.run.seed, recipe.data.shuffle)
        if self._rewards is None:
            return Demonstrations(recipe, stream, trainer)
        answerer = Answerer(recipe, self.model, self._player, self._rewards, Sampler(workers, recipe))
        return (SingleStream if recipe.algorithm.name == "spo" else GroupRollouts)(recipe, stream, answerer, trainer)

    def _attempt(self, workers: Workers) -> Experience:
        recipe = self.recipe
        trainer = Trainer(workers.ranks, recipe, self.layout, self.model)
        experience = self._experience(workers, trainer)
        checkpoints = Keeper(self.folder, recipe, self._identity, trainer, {"experience": experience}, self._rows)
        with (
            progress_bar(recipe.algorithm.name, recipe.run.steps) as progress,
            dashboards(self.folder, recipe) as boards,
            ExitStack() as on_leaving,
        ):
            on_leaving.callback(experience.abandon)
            monitor = Monitor(self.folder, self.layout.ranks, [progress, *boards, *self.listeners])
            snapshots = Snapshots(self.folder, recipe, self.model.chat.tokenizer)
            step = run_loop(recipe, self._is_last, self.held_out, experience, trainer, monitor, snapshots, checkpoints)
        experience.hand_back()
        retire_exports(self.folder, step)
        trainer.export(self.folder / "hf")
        if recipe.model.lora.rank:
            trainer.export_adapter(self.folder / "adapter")
        mark_finished(self.folder, step)
        log.info("The trained model is in %s", self.folder / "hf")
        return experience


def train(recipe: Recipe) -> Path:
    """Returns the run folder."""
    training = Training(recipe)
    training.run()
    return training.folder
