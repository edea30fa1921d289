"""Trains a recipe, and leaves metrics and the final model in its run folder."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_ext.cluster.placement import start_workers
from nemo_ext.config.loading import save_recipe
from nemo_ext.config.schema import Recipe
from nemo_ext.data.dataset import Dataset, Stream
from nemo_ext.errors import UserError
from nemo_ext.jobs.setup import open_model
from nemo_ext.loop import run_loop
from nemo_ext.monitor.metrics import METRICS_FILE, Monitor
from nemo_ext.monitor.progress import progress_bar
from nemo_ext.policy.trainer import Trainer
from nemo_ext.rewards.scoring import Rewards
from nemo_ext.rollout.experience import Demonstrations, Experience, Rollouts
from nemo_ext.rollout.sampler import Sampler

log = logging.getLogger(__name__)


class Training:
    """Constructing it checks the model, layout, data and rewards. Nothing starts until `run`."""

    def __init__(self, recipe: Recipe) -> None:
        self._as_given, self.folder = recipe, Path(recipe.run.dir).expanduser()
        if (self.folder / METRICS_FILE).exists():
            raise UserError(f"{self.folder} already holds a run; choose another run.dir")
        if recipe.data.train is None:
            raise UserError("data.train is required")
        is_rl = recipe.algorithm.is_rl
        self.recipe, self.model, self.layout = open_model(recipe)
        dataset = self.open_data(recipe.data.train)
        dataset.first_examples(1)
        self.stream = Stream(dataset, recipe.run.seed, recipe.data.shuffle)
        self.held_out = []
        if recipe.data.validation is not None:
            self.held_out = self.open_data(recipe.data.validation).first_examples(recipe.validation.max_rows)
        if is_rl:
            self.rewards = Rewards(recipe.rewards)
            self.rewards.require_answers([*dataset.samples, *(example.sample for example in self.held_out)])

    def open_data(self, path: str) -> Dataset:
        is_rl = self.recipe.algorithm.is_rl
        max_images = self.recipe.rollout.max_images if is_rl else None
        return Dataset(path, self.recipe.data, self.model.chat, as_prompts=is_rl, max_images=max_images)

    @contextmanager
    def workers(self) -> Iterator[tuple[Trainer, Experience]]:
        recipe, is_rl = self.recipe, self.recipe.algorithm.is_rl
        log.info("Starting %s on %d trainer ranks (%s)", recipe.algorithm.name.upper(), self.layout.ranks, self.layout)
        with start_workers(recipe, self.layout, trains=True) as workers:
            trainer = Trainer(workers.ranks, recipe, self.layout, self.model)
            if is_rl:
                yield (
                    trainer,
                    Rollouts(
                        recipe,
                        self.model,
                        self.rewards,
                        Sampler(workers.engines, workers.ranks, recipe.takes_turns),
                        trainer,
                    ),
                )
            else:
                yield trainer, Demonstrations(trainer)

    def run(self, trainer: Trainer, experience: Experience) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        save_recipe(self._as_given, self.folder / "recipe.yaml")
        with progress_bar(self.recipe.algorithm.name, self.recipe.run.steps) as progress:
            monitor = Monitor(self.folder, self.layout.ranks, [progress])
            run_loop(self.recipe, self.stream, self.held_out, experience, trainer, monitor)
        experience.hand_back()
        trainer.export(self.folder / "hf")
        log.info("The trained model is in %s", self.folder / "hf")


def train(recipe: Recipe) -> Path:
    """Returns the run folder."""
    training = Training(recipe)
    with training.workers() as parts:
        training.run(*parts)
    return training.folder
