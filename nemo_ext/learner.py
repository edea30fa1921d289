"""The Python API for an agent loop that collects its own trajectories."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from nemo_ext.algorithms.batch import mini_batches
from nemo_ext.checkpoints.keeper import Keeper
from nemo_ext.checkpoints.lock import locked
from nemo_ext.checkpoints.run_folder import record_recipe, require_no_foreign_files
from nemo_ext.cluster.placement import start_workers
from nemo_ext.config.loading import load_recipe
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.errors import UserError
from nemo_ext.experience.agreement import RecordedGapCheck
from nemo_ext.experience.recorded import to_group
from nemo_ext.experience.source import batch_metrics
from nemo_ext.files import require_empty
from nemo_ext.jobs.demo_assets import with_demo_assets
from nemo_ext.jobs.setup import open_model, run_identity
from nemo_ext.monitor.dashboards import dashboards
from nemo_ext.monitor.metrics import Monitor
from nemo_ext.monitor.snapshots import Snapshots
from nemo_ext.policy.trainer import Trainer


class Learner:
    """Trains on groups of trajectories in ART's form. Its workers live within a `with` block.

    It keeps a run folder as `nemo-ext train` does, resumes from it, and saves when the block ends.
    """

    def __init__(self, recipe: str, *overrides: str) -> None:
        # Naming trajectories as the data is what turns generation off.
        given = load_recipe(
            recipe, [*overrides, "data.trajectories=(from Python)", "data.train=null", "data.validation=null"]
        )
        self._folder = Path(given.run.dir).expanduser()
        require_no_foreign_files(self._folder)
        self._recipe, self._model, self._layout = open_model(with_demo_assets(given, self._folder / "assets"))
        self._finder = ImageFinder([Path(given.data.image_dir or ".").absolute()], given.data.allow_urls)
        self.steps = 0

    def __enter__(self) -> Self:
        recipe, folder = self._recipe, self._folder
        with ExitStack() as stack:
            stack.enter_context(locked(folder))
            workers = stack.enter_context(start_workers(recipe, self._layout, folder / "logs", trains=True))
            self._trainer = Trainer(workers.ranks, recipe, self._layout, self._model)
            self._checkpoints = Keeper(folder, recipe, run_identity(recipe, self._model), self._trainer, {})
            self._gap_check = RecordedGapCheck(self._trainer, recipe)
            self.steps = self._resumed_at = self._checkpoints.resume() or 0
            self._monitor = Monitor(folder, self._layout.ranks, stack.enter_context(dashboards(folder, recipe)))
            self._snapshots = Snapshots(folder, recipe, self._model.chat.tokenizer)
            self._monitor.rewind(self.steps)
            self._snapshots.rewind(self.steps)
            record_recipe(folder, recipe)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self._stack:
            if kind is None and self._recipe.checkpoint.every and self.steps > self._resumed_at:
                if self.steps > self._checkpoints.saved_step:
                    self._checkpoints.save(self.steps, {}, is_last=True)
                self._checkpoints.finish()

    def step(self, groups: Iterable[Any]) -> dict[str, float]:
        """One training step. Each group is a list of trajectories, as dicts or as ART's own objects."""
        batch = []
        for index, group in enumerate(groups):
            try:
                batch.append(to_group(_plain(group), f"group {index}", self._recipe, self._model, self._finder))
            except UserError as error:
                raise UserError(f"group {index}: {error}") from None
        if not batch:
            raise UserError("a step needs at least one group")
        self._gap_check.check(batch)
        self.steps += 1
        with self._monitor.step(self.steps) as metrics:
            metrics |= batch_metrics(batch) | self._trainer.step(self.steps, mini_batches(batch, self._recipe))
            self._snapshots.take(self.steps, batch, self._trainer.expert_load)
        self._checkpoints.review(self.steps)
        if self._checkpoints.is_due(self.steps, is_last=self.steps == self._recipe.run.steps):
            self._checkpoints.save(self.steps, metrics)
        return metrics

    def export(self, folder: str | Path) -> None:
        """Write the current weights as a Hugging Face model, into a new or empty folder."""
        require_empty(Path(folder), "the export")
        self._trainer.export(Path(folder))


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
