"""The Python API for an agent loop that collects its own trajectories."""

from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from nemo_ext.config.loading import load_recipe
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.errors import UserError
from nemo_ext.files import require_empty
from nemo_ext.rollout.agreement import RecordedGapCheck
from nemo_ext.rollout.recorded import GroupReader
from nemo_ext.rollout.source import Batch, batch_metrics
from nemo_ext.run.checkpoints.lock import locked
from nemo_ext.run.checkpoints.run_folder import record_recipe, require_no_foreign_files
from nemo_ext.run.demo_assets import with_demo_assets
from nemo_ext.run.run import open_run
from nemo_ext.run.setup import checked_algorithm, open_model, run_identity
from nemo_ext.run.workers import start_workers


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
        checked_algorithm(given)
        self._recipe, self._model, self._layout = open_model(with_demo_assets(given, self._folder / "assets"))
        self._finder = ImageFinder([Path(given.data.image_dir or ".").absolute()], given.data.allow_urls)
        self._reader = GroupReader(self._model, self._recipe.data, self._recipe.algorithm)
        self.steps = 0

    def __enter__(self) -> Self:
        recipe, folder = self._recipe, self._folder
        with ExitStack() as stack:
            stack.enter_context(locked(folder))
            workers = stack.enter_context(start_workers(recipe, self._layout, folder / "logs", trains=True))
            self._run = stack.enter_context(open_run(recipe, workers, run_identity(recipe, self._model)))
            self._gap_check = RecordedGapCheck(self._run.trainer, recipe.rollout.max_logprob_gap)
            self.steps = self._run.step
            record_recipe(folder, recipe)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        checkpoints = self._run.checkpoints
        with self._stack:
            if kind is None and self._recipe.checkpoint.every and self.steps > (self._run.resumed_step or 0):
                if self.steps > checkpoints.saved_step:
                    checkpoints.save(self.steps, {}, source=None, is_last=True)
                checkpoints.finish()

    def step(self, groups: Iterable[Any]) -> dict[str, float]:
        """One training step. Each group is a list of trajectories, as dicts or as ART's own objects."""
        read = []
        for index, group in enumerate(groups):
            try:
                read.append(self._reader.read(_plain(group), f"group {index}", self._finder))
            except UserError as error:
                raise UserError(f"group {index}: {error}") from None
        if not read:
            raise UserError("a step needs at least one group")
        self._gap_check.check(read)
        self.steps += 1
        with self._run.monitor.step(self.steps) as metrics:
            metrics |= self._run.update(self.steps, Batch(read, batch_metrics(read)))
        checkpoints = self._run.checkpoints
        checkpoints.review(self.steps)
        if checkpoints.is_due(self.steps, is_last=self.steps == self._recipe.run.steps):
            checkpoints.save(self.steps, metrics, source=None)
            checkpoints.wait()  # the caller may look for it
        return metrics

    def export(self, folder: str | Path) -> None:
        """Write the current weights as a Hugging Face model, into a new or empty folder."""
        require_empty(Path(folder), "the export")
        self._run.trainer.export(Path(folder))


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump())
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
