"""Rows encoded on demand, as prompts to answer or as whole conversations."""

import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from nemo_ext.config.data import Sources, as_sources
from nemo_ext.core.errors import UserError
from nemo_ext.data.encoder import Example, RowEncoder, Unusable
from nemo_ext.data.row_warnings import RowWarnings
from nemo_ext.data.rows import BadRow, Rows, SetAside

log = logging.getLogger(__name__)

_CHECKED_ON_OPENING = 500
_MOST_IN_A_ROW = 2000  # unusable rows; past this the settings are wrong, not the rows
_MOST_WARNINGS = 50
_MOST_THREADS = 8


class Dataset:
    """Rows as a recipe sees them. It sets aside, skips and counts those that cannot be trained on."""

    def __init__(self, sources: Sources, encoder: RowEncoder) -> None:
        self.rows, self.encoder = Rows(as_sources(sources), encoder.settings), encoder
        self.has_videos = False  # among the rows that were checked on opening
        self.set_aside: set[int] = set()  # too long, or with nothing to learn from
        self.skipped: set[int] = set()  # malformed
        self.warnings = RowWarnings()
        self._counted = np.zeros(len(self.rows), bool)  # the rows whose warnings are among those
        self._unusable_in_a_row = 0
        self._ahead: dict[int, Future[Example]] = {}
        self._threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)) // 2 or 1, _MOST_THREADS))

    def __len__(self) -> int:
        return len(self.rows)

    def check_first_rows(self) -> list[Path]:
        """Finds most mistakes, and logs most warnings, before any worker starts. Returns the media files it saw."""
        found: list[Path | bytes | str] = []
        checked = min(len(self), _CHECKED_ON_OPENING)
        for index in range(checked):
            with self._tolerating(index), self.rows.reading(index, self.encoder.as_pairs) as (sample, finder):
                sample = self.encoder.as_asked(sample, finder)
                found += map(finder.find, sample.images)
                found += (finder.find(file, "video") for video in sample.videos for file in video.files)
                self.has_videos |= bool(sample.videos)
                self._count(index, sample.id, sample.warnings)
        self.warnings.log_new(f"{checked} rows" if checked == len(self) else f"the first {checked} rows")
        self.first_examples(1)
        return [image for image in found if isinstance(image, Path)]

    def encode(self, index: int) -> Example:
        """The row however long it is, and whatever it has to learn from. Raises BadRow if it is malformed."""
        with self.rows.reading(index, self.encoder.as_pairs) as (sample, finder):
            return self.encoder.whole(index, sample, finder)

    def usable(self, index: int) -> Example:
        """The row if it can be trained on. Raises BadRow or SetAside if not."""
        with self.rows.reading(index, self.encoder.as_pairs) as (sample, finder):
            try:
                return self.encoder.usable(index, sample, finder)
            except Unusable as reason:
                raise SetAside(*self.rows.place(index), str(reason), reason.warnings) from None

    def prepare(self, indices: Iterable[int]) -> None:
        """Starts to decode and resize rows that will be asked for next. A bad one is reported only then."""
        wanted = dict.fromkeys(index for index in indices if index not in self.set_aside and index not in self.skipped)
        self._ahead = {index: self._ahead.get(index) or self._threads.submit(self.usable, index) for index in wanted}

    def example(self, index: int) -> Example | None:
        """The encoded row, or None if it cannot be trained on. Rows are never cut."""
        if index in self.set_aside or index in self.skipped:
            return None
        with self._tolerating(index):
            example = self._ahead.pop(index).result() if index in self._ahead else self.usable(index)
            self._unusable_in_a_row = 0
            self._count(index, example.sample.id, example.sample.warnings)
            self.warnings.log_new("the rows read so far")
            return example
        return None

    def will_set_aside(self, index: int) -> bool:
        """Whether `example` would set the row aside or skip it. A row that would stop the run is neither."""
        if index in self.set_aside or index in self.skipped:
            return True
        if index not in self._ahead:
            self._ahead[index] = self._threads.submit(self.usable, index)
        error = self._ahead[index].exception()
        return isinstance(error, SetAside) or (isinstance(error, BadRow) and self.encoder.settings.on_bad_row != "stop")

    def first_examples(self, limit: int | None = None) -> list[Example]:
        """With a limit, each source gets its share."""
        by_source: dict[str, list[range]] = {}
        for part, start in zip(self.rows.parts, self.rows.starts, strict=False):
            by_source.setdefault(part.source.path, []).append(range(start, start + len(part.table)))
        examples: list[Example] = []
        for number, ranges in enumerate(by_source.values()):
            wanted = len(self) if limit is None else -(-limit * (number + 1) // len(by_source))
            for index in (index for each in ranges for index in each):
                if len(examples) >= wanted:
                    break
                if example := self.example(index):
                    examples.append(example)
        return examples

    def _count(self, index: int, name: str, warnings: tuple[str, ...]) -> None:
        if not self._counted[index]:
            self._counted[index] = True
            self.warnings.add(name, warnings)

    @contextmanager
    def _tolerating(self, index: int) -> Iterator[None]:
        try:
            yield
        except SetAside as row:
            self.set_aside.add(index)
            self._report("Set aside", f"{row.file}, row {row.row} {row.reason}")
        except BadRow as error:
            if self.encoder.settings.on_bad_row == "stop":
                advice = "data.on_bad_row=skip would go on without it"
                raise BadRow(error.file, error.row, f"{error.reason} ({advice})") from None
            self.skipped.add(index)
            self._report("Skipped", str(error))

    def _report(self, fate: str, reason: str) -> None:
        count = len(self.set_aside) + len(self.skipped)
        self._unusable_in_a_row += 1
        if count == len(self):
            raise UserError(f"no row of {self.rows.name} is usable; for one, {reason}")
        if self._unusable_in_a_row > _MOST_IN_A_ROW:
            raise UserError(f"{_MOST_IN_A_ROW} rows in a row of {self.rows.name} are unusable; for one, {reason}")
        if count < _MOST_WARNINGS:
            log.warning("%s: %s", fate, reason)
        elif count == _MOST_WARNINGS:
            log.warning("%s: %s. Further ones are only counted", fate, reason)
