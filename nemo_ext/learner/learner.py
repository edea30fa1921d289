"""Trains in a loop that the user writes."""

import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Self

import PIL.Image
import PIL.ImageOps

from nemo_ext.commands.demo_assets import with_demo_assets
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.core.token_columns import WEIGHT_VERSIONS
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.columns import column_key
from nemo_ext.data.encoder import Example, Unusable
from nemo_ext.data.image_files import ImageFinder, as_rgb
from nemo_ext.data.records import RowFormat, to_sample
from nemo_ext.data.row_warnings import RowWarnings
from nemo_ext.learner.answers import Answer, OutsideEpisode, as_group
from nemo_ext.learner.engines import Engines
from nemo_ext.rollout.agreement import RecordedGapCheck
from nemo_ext.rollout.recorded import GroupReader
from nemo_ext.rollout.review import Review
from nemo_ext.rollout.source import Batch, batch_metrics
from nemo_ext.run.checkpoints.lock import locked
from nemo_ext.run.checkpoints.run_folder import record_recipe, require_no_foreign_files
from nemo_ext.run.run import open_run
from nemo_ext.run.setup import (
    check_the_agent,
    checked_algorithm,
    checked_tools,
    open_model,
    open_rewards,
    row_encoder,
    run_identity,
)
from nemo_ext.run.workers import start_workers
from nemo_ext.system.files import require_empty


class Learner:
    """Trains on groups of episodes: your own in ART's form or, with `generate=True`, those that it samples.

    Its workers live within a `with` block. It keeps a run folder as `nemo-ext train` does, resumes from it, and saves
    when the block ends.
    """

    def __init__(self, recipe: str, *overrides: str, generate: bool = False) -> None:
        # Naming trajectories as the data is what turns generation off.
        trajectories = f"data.trajectories={'null' if generate else '(from Python)'}"
        given = load_recipe(recipe, [*overrides, trajectories, "data.train=null", "data.validation=null"])
        algorithm = given.algorithm
        if generate and (not algorithm.is_rl or algorithm.name == "spo" or algorithm.dynamic_sampling):
            raise UserError(f"a Learner cannot train with {algorithm.name}, or with dynamic sampling")
        self._folder = Path(given.run.dir).expanduser()
        require_no_foreign_files(self._folder)
        checked_algorithm(given)
        check_the_agent(given)
        self._rewards = open_rewards(given) if generate else None
        self._recipe, self._model, self._layout = open_model(with_demo_assets(given, self._folder / "assets"))
        self._finder = ImageFinder([Path(given.data.image_dir or ".").absolute()], given.data.allow_urls)
        self._reader = GroupReader(self._model, self._recipe.data, self._recipe.algorithm)
        self._encoder = row_encoder(self._recipe, self._model) if generate else None
        self._row_warnings = RowWarnings()
        self._engines: Engines | None = None
        self.steps = 0

    def __enter__(self) -> Self:
        recipe, folder = self._recipe, self._folder
        with ExitStack() as stack:
            stack.enter_context(locked(folder))
            if self._rewards:
                self._rewards.check()
                checked_tools(recipe.tools).check()
            workers = stack.enter_context(start_workers(recipe, self._layout, folder / "logs", trains=True))
            self._run = stack.enter_context(open_run(recipe, workers, run_identity(recipe, self._model)))
            self._gap_check = RecordedGapCheck(self._run.trainer, recipe.rollout.max_logprob_gap)
            self._review = Review(self._run.trainer, recipe.rollout, recipe.model.dtype, folder)
            self.steps = self._run.step
            record_recipe(folder, recipe)
            if self._rewards:
                self._engines = stack.enter_context(Engines(recipe, workers, stack.enter_context(self._rewards)))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, kind: type | None, *_: object) -> None:
        with self._stack:
            if kind is None and self._recipe.checkpoint.every and self.steps > (self._run.resumed_step or 0):
                self.save()
                self._run.checkpoints.finish()
        self._engines = None

    def sample(self, rows: Iterable[Mapping[str, Any]], count: int | None = None) -> list[list[Answer]]:
        """A group of `count` episodes for each row, by default `algorithm.group_size`.

        A row is a dict in any shape that a data file may have. Its images may be Pillow's.
        """
        engines = self._generating()
        if isinstance(rows, Mapping | str) or (count is not None and count < 1):
            raise UserError("sample takes a list of rows, and a count of at least 1")
        examples = [self._example(index, row) for index, row in enumerate(rows)]
        self._row_warnings.log_new("the rows read so far")
        return engines.sample(examples, count or self._recipe.algorithm.group_size)

    def score(self, groups: Iterable[Sequence[Answer]]) -> None:
        """Sets each answer's `reward` and `scores` by the recipe's rewards."""
        if groups := list(groups):
            self._generating().score(groups)

    def episode(self) -> AbstractContextManager[OutsideEpisode]:
        """For a `with` block, within which any program can play one episode through the endpoint."""
        return self._generating().episode()

    def step(self, groups: Iterable[Any]) -> dict[str, float]:
        """One training step. Each group is a list of answers, or of trajectories as dicts or as ART's own objects."""
        sampled, recorded, failures = [], [], []
        for index, group in enumerate(groups):
            try:
                if isinstance(group, list | tuple) and group and all(isinstance(each, Answer) for each in group):
                    sampled += self._within_the_bound(as_group(group, f"group {index}"))
                    failures += [answer.failure for answer in group if answer.failure]
                else:
                    recorded.append(self._reader.read(_plain(group), f"group {index}", self._finder))
            except UserError as error:
                raise UserError(f"group {index}: {error}") from None
        if not (sampled or recorded):
            raise UserError(
                f"every answer has failed; for one, {failures[0]}" if failures else "a step needs at least one group"
            )
        if sampled and recorded:
            raise UserError("a step takes either answers that this Learner sampled, or recorded groups, but not both")
        return self._with_the_trainer(lambda: self._update(sampled or recorded, is_sampled=bool(sampled)))

    def save(self) -> Path:
        """Writes a checkpoint of this step, unless there is one. Returns its folder."""
        if not self.steps:
            raise UserError("nothing has been trained yet; export writes the starting model")
        if self.steps > self._run.checkpoints.saved_step:
            self._with_the_trainer(lambda: self._save({}))
        return self._folder / "checkpoints" / f"step-{self.steps:06}"

    def export(self, folder: str | Path) -> None:
        """Write the current weights as a Hugging Face model, into a new or empty folder."""
        require_empty(Path(folder), "the export")
        self._with_the_trainer(lambda: self._run.trainer.export(Path(folder)))

    def _generating(self) -> Engines:
        if self._engines is None:
            raise UserError("this needs `with Learner(recipe, generate=True)`, which starts the engines")
        return self._engines

    def _with_the_trainer[T](self, work: Callable[[], T]) -> T:
        return self._engines.with_the_trainer(work) if self._engines else work()

    def _example(self, index: int, row: Mapping[str, Any]) -> Example:
        data, name = self._recipe.data, f"row {index}"
        row_format = RowFormat(data.columns, frozenset(map(column_key, data.ignored_columns)), data.choice_answer)
        assert self._encoder is not None
        try:
            example = self._encoder.usable(index, to_sample(_plain(row), name, "data", row_format), self._finder)
        except UserError as error:
            raise UserError(f"{name} {error}" if isinstance(error, Unusable) else f"{name}: {error}") from None
        self._row_warnings.add(name, example.sample.warnings)
        return example

    def _within_the_bound(self, group: TrajectoryGroup | None) -> list[TrajectoryGroup]:
        if group is None:
            return []
        age = self.steps - min(int(each.columns[WEIGHT_VERSIONS].min()) for each in group.trajectories)
        if age > self._recipe.rollout.steps_ahead:
            raise UserError(f"its staleness is {age}, so rollout.max_staleness must be at least that")
        return [group]

    def _update(self, groups: list[TrajectoryGroup], is_sampled: bool) -> dict[str, float]:
        step, batch = self.steps + 1, Batch(groups, batch_metrics(groups))
        if is_sampled:
            self._review(step, batch, probes=())
        else:
            self._gap_check.check(groups)
        with self._run.monitor.step(step) as metrics:
            metrics |= self._run.update(step, batch)
        self.steps = step
        self._run.checkpoints.review(step)
        if self._run.checkpoints.is_due(step, is_last=step == self._recipe.run.steps):
            self._save(metrics)
        return metrics

    def _save(self, metrics: dict[str, float]) -> None:
        self._run.checkpoints.save(self.steps, metrics, source=None)
        self._run.checkpoints.wait()  # the caller may look for it


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump())
    if isinstance(value, PIL.Image.Image):
        file = io.BytesIO()
        as_rgb(PIL.ImageOps.exif_transpose(value)).save(file, "PNG", compress_level=1)
        return file.getvalue()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
