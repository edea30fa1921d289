"""Trains a recipe, from its run folder's checkpoint if there is one, and leaves the final model there."""

import logging
import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from nemo_ext.atomic import write_atomically
from nemo_ext.checkpoints.keeper import STOP_SIGNALS, Keeper, resumable_state
from nemo_ext.checkpoints.lock import locked
from nemo_ext.cluster.placement import Workers, start_workers
from nemo_ext.cluster.sampler import Sampler
from nemo_ext.config.loading import save_recipe
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Dataset, Stream
from nemo_ext.errors import UserError, WorkerFailure
from nemo_ext.jobs.setup import open_model
from nemo_ext.loop import run_loop
from nemo_ext.models.reading import WeightFiles
from nemo_ext.monitor.metrics import Monitor
from nemo_ext.monitor.progress import progress_bar
from nemo_ext.policy.trainer import Trainer
from nemo_ext.rewards.scoring import Rewards
from nemo_ext.rollout.experience import Demonstrations, Experience, Rollouts

log = logging.getLogger(__name__)

_FINISHED = "finished"  # holds the step that hf/ was written at


class Training:
    """Constructing it checks the model, layout, data and rewards. Nothing starts until `run`."""

    def __init__(self, recipe: Recipe, check_packages: bool = True) -> None:
        self._as_given, self.folder = recipe, Path(recipe.run.dir).expanduser()
        if recipe.data.train is None:
            raise UserError("data.train is required")
        self.recipe, self.model, self.layout = open_model(recipe, check_packages)
        self.dataset = self.open_data(recipe.data.train)
        self.dataset.first_examples(1)
        self.held_out = []
        if recipe.data.validation is not None:
            self.held_out = self.open_data(recipe.data.validation).first_examples(recipe.validation.max_rows)
        if recipe.algorithm.is_rl:
            self.rewards = Rewards(recipe.rewards)
            self.rewards.require_answers([*self.dataset.samples, *(example.sample for example in self.held_out)])
        self._identity = {
            "the model at model.path": WeightFiles(self.model, recipe.model.expert_layout).fingerprint(),
            "the dataset at data.train": self.dataset.fingerprint,
            "model.dtype": recipe.model.dtype,
            "model.freeze": sorted(recipe.model.freeze),
            "algorithm.name": recipe.algorithm.name,
            "run.seed": recipe.run.seed,
            "data.shuffle": recipe.data.shuffle,
        }
        if not resumable_state(self.folder, self._identity) and (self.folder / "hf").exists():
            raise UserError(f"{self.folder} holds a model, but no checkpoint to go on from; choose another run.dir")

    def open_data(self, path: str) -> Dataset:
        is_rl = self.recipe.algorithm.is_rl
        max_images = self.recipe.rollout.max_images if is_rl else None
        return Dataset(path, self.recipe.data, self.model.chat, as_prompts=is_rl, max_images=max_images)

    def run(self, then: Callable[[Experience], Any] = lambda experience: None) -> Any:
        """`then` gets the trained policy before the workers end, and its result is returned."""
        recipe, finished = self.recipe, self.folder / _FINISHED
        with locked(self.folder), ExitStack() as handlers:
            if finished.exists() and int(finished.read_text()) >= recipe.run.steps and (self.folder / "hf").exists():
                log.info(
                    "%s has finished; raise run.steps to go on. The model is in %s", self.folder, self.folder / "hf"
                )
                return None
            for number in STOP_SIGNALS:
                handlers.callback(signal.signal, number, signal.getsignal(number))
            save_recipe(self._as_given, self.folder / "recipe.yaml")
            log.info(
                "Starting %s on %d trainer ranks (%s)", recipe.algorithm.name.upper(), self.layout.ranks, self.layout
            )
            for restarts_left in range(recipe.faults.restarts, -1, -1):
                # A failure to start is not retried: it would only happen again.
                with start_workers(recipe, self.layout, self.folder / "logs", trains=True) as workers:
                    try:
                        return then(self._attempt(workers))
                    except WorkerFailure as failure:
                        if not restarts_left:
                            raise
                        log.warning("%s. Restarting from the last checkpoint.", failure)

    def _attempt(self, workers: Workers) -> Experience:
        recipe = self.recipe
        trainer = Trainer(workers.ranks, recipe, self.layout, self.model)
        stream = Stream(self.dataset, recipe.run.seed, recipe.data.shuffle)
        experience: Experience = Demonstrations(recipe, stream, trainer)
        if recipe.algorithm.is_rl:
            experience = Rollouts(recipe, stream, self.model, self.rewards, Sampler(workers, recipe), trainer)
        checkpoints = Keeper(self.folder, recipe, self._identity, trainer, {"data": stream})
        with progress_bar(recipe.algorithm.name, recipe.run.steps) as progress:
            monitor = Monitor(self.folder, self.layout.ranks, [progress])
            run_loop(recipe, self.held_out, experience, trainer, monitor, checkpoints)
        experience.hand_back()
        trainer.export(self.folder / "hf")
        write_atomically(self.folder / _FINISHED, str(recipe.run.steps))
        log.info("The trained model is in %s", self.folder / "hf")
        return experience


def train(recipe: Recipe) -> Path:
    """Returns the run folder."""
    training = Training(recipe)
    training.run()
    return training.folder
