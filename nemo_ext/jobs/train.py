"""Trains a recipe, from its run folder's checkpoint if there is one, and leaves the final model there."""

import logging
import math
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import Any

from nemo_ext.atomic import write_atomically
from nemo_ext.checkpoints.keeper import Keeper, resumable_state
from nemo_ext.checkpoints.lock import locked
from nemo_ext.cluster.placement import Workers, start_workers
from nemo_ext.cluster.sampler import Sampler
from nemo_ext.config.data import Sources
from nemo_ext.config.loading import save_recipe
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Dataset, Example
from nemo_ext.data.stream import Stream
from nemo_ext.errors import UserError, WorkerFailure
from nemo_ext.experience.answering import Answerer
from nemo_ext.experience.demonstrations import Demonstrations
from nemo_ext.experience.recorded import RecordedGroups, Replay
from nemo_ext.experience.rollouts import GroupRollouts
from nemo_ext.experience.single_stream import SingleStream
from nemo_ext.experience.source import Experience
from nemo_ext.jobs.setup import open_data, open_model, run_identity
from nemo_ext.loop import run_loop
from nemo_ext.monitor.dashboards import dashboards
from nemo_ext.monitor.metrics import Listener, Monitor
from nemo_ext.monitor.progress import progress_bar
from nemo_ext.monitor.snapshots import Snapshots
from nemo_ext.policy.trainer import Trainer
from nemo_ext.rewards.pool import Rewards
from nemo_ext.rollout.playing import Player

log = logging.getLogger(__name__)

_FINISHED = "finished"  # holds the step that hf/ was written at


class Training:
    """Constructing it checks the model, layout, data and rewards. Nothing starts until `run`."""

    def __init__(self, recipe: Recipe, check_packages: bool = True) -> None:
        self._as_given, self.folder = recipe, Path(recipe.run.dir).expanduser()
        if not (recipe.data.train or recipe.data.trajectories):
            raise UserError("data.train is required")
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
                self.held_out = validation.first_examples(recipe.validation.max_rows)
                self.inputs += [*validation.rows.files(), *validation.check_first_rows()]
        if recipe.run.epochs:
            steps = math.ceil(recipe.run.epochs * rows / recipe.algorithm.prompts_per_step)
            self.recipe = self.recipe.changed("run", steps=min(steps, recipe.run.steps))
        self._identity = run_identity(self.recipe, self.model) | {
            f"the dataset at data.{'trajectories' if recipe.data.trajectories else 'train'}": fingerprint
        }
        if not resumable_state(self.folder, self._identity) and (self.folder / "hf").exists():
            raise UserError(f"{self.folder} holds a model, but no checkpoint to go on from; choose another run.dir")

    def open_data(self, sources: Sources) -> Dataset:
        return open_data(sources, self.recipe, self.model, self._rewards.answer_needed_by if self._rewards else None)

    def run(self, then: Callable[[Experience], Any] = lambda experience: None) -> Any:
        """`then` gets the trained policy before the workers end, and its result is returned."""
        recipe, finished = self.recipe, self.folder / _FINISHED
        with locked(self.folder):
            if finished.exists() and int(finished.read_text()) >= recipe.run.steps and (self.folder / "hf").exists():
                log.info(
                    "%s has finished; raise run.steps to go on. The model is in %s", self.folder, self.folder / "hf"
                )
                return None
            if recipe.engine:
                self._player.toolbox.check()
            save_recipe(self._as_given, self.folder / "recipe.yaml")
            log.info(
                "Starting %s on %d trainer ranks (%s)", recipe.algorithm.name.upper(), self.layout.ranks, self.layout
            )
            for restarts_left in range(recipe.faults.restarts, -1, -1):
                # A failure to start is not retried: it would only happen again.
                with (
                    start_workers(recipe, self.layout, self.folder / "logs", trains=True) as workers,
                    self._rewards or nullcontext(),
                ):
                    try:
                        return then(self._attempt(workers))
                    except WorkerFailure as failure:
                        if not restarts_left:
                            raise
                        log.warning("%s. Restarting from the last checkpoint.", failure)

    def _experience(self, workers: Workers, trainer: Trainer) -> Experience:
        recipe = self.recipe
        if recipe.data.trajectories:
            return Replay(recipe, self._recorded)
        stream = Stream(self._dataset, recipe.run.seed, recipe.data.shuffle)
        if self._rewards is None:
            return Demonstrations(recipe, stream, trainer)
        answerer = Answerer(recipe, self.model, self._player, self._rewards, Sampler(workers, recipe))
        return (SingleStream if recipe.algorithm.name == "spo" else GroupRollouts)(recipe, stream, answerer, trainer)

    def _attempt(self, workers: Workers) -> Experience:
        recipe = self.recipe
        trainer = Trainer(workers.ranks, recipe, self.layout, self.model)
        experience = self._experience(workers, trainer)
        checkpoints = Keeper(self.folder, recipe, self._identity, trainer, {"experience": experience})
        with (
            checkpoints.stopping_on_signals(),
            progress_bar(recipe.algorithm.name, recipe.run.steps) as progress,
            dashboards(self.folder, recipe) as boards,
            ExitStack() as on_leaving,
        ):
            on_leaving.callback(experience.abandon)
            monitor = Monitor(self.folder, self.layout.ranks, [progress, *boards, *self.listeners])
            snapshots = Snapshots(self.folder, recipe, self.model.chat.tokenizer)
            run_loop(recipe, self.held_out, experience, trainer, monitor, snapshots, checkpoints)
        experience.hand_back()
        trainer.export(self.folder / "hf")
        if recipe.model.lora.rank:
            trainer.export_adapter(self.folder / "adapter")
        write_atomically(self.folder / _FINISHED, str(recipe.run.steps))
        log.info("The trained model is in %s", self.folder / "hf")
        return experience


def train(recipe: Recipe) -> Path:
    """Returns the run folder."""
    training = Training(recipe)
    training.run()
    return training.folder
