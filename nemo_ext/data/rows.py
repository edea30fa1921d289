"""The rows of one or more sources, as Samples by index. Nothing here needs a model."""

import bisect
import hashlib
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nemo_ext.config.data import Data, Source
from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import column_key
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.pairs import to_pair
from nemo_ext.data.records import RowFormat, to_sample
from nemo_ext.data.sample import Sample
from nemo_ext.data.tables.opening import TableOptions, open_tables
from nemo_ext.data.tables.storage import Storage
from nemo_ext.data.tables.table import FileTable, Table
from nemo_ext.data.video_files import UnusableVideo


class RowError(UserError):
    """Something about one row, named by its file and number."""

    def __init__(self, file: str, row: int, reason: str, warnings: tuple[str, ...] = ()) -> None:
        super().__init__(f"{file}, row {row}: {reason}")
        self.file, self.row, self.reason, self.warnings = file, row, reason, warnings


class BadRow(RowError):
    """A row that is malformed."""


class SetAside(RowError):
    """A sound row that cannot be trained on: it is too large, its video is damaged, or it has nothing to learn from."""


@dataclass(frozen=True)
class Part:
    """One table, and the source that it belongs to."""

    table: Table
    source: Source
    name: str  # for metrics
    row_format: RowFormat
    lane: int  # parts of one lane are shuffled together
    finder: ImageFinder


class Rows:
    """`item_key` is for files whose rows are lists of objects with that key."""

    def __init__(self, sources: list[Source], settings: Data, item_key: str | None = None) -> None:
        self.name = ", ".join(source.path for source in sources)
        is_weighted = any(source.weight is not None for source in sources)
        self.weights = [source.weight or 1.0 for source in sources] if is_weighted else [1.0]
        self.parts: list[Part] = []
        self._reading = threading.Lock()  # tables keep open files and caches
        storage, ignored = Storage(), frozenset(map(column_key, settings.ignored_columns))
        for index, source in enumerate(sources):
            name = source.name or Path(source.path.partition("@")[0].split("*")[0]).stem or "data"
            columns, lane = source.columns or settings.columns, index if is_weighted else 0
            options = TableOptions(storage, columns, source.encoding or settings.encoding, item_key)
            tables = [table for table in open_tables(source.path, options) if len(table)]
            if not tables:
                raise UserError(f"{source.path} has no rows")
            for table in tables:
                folders = [table.folder, table.folder.parent, table.folder / "png", table.folder / "images"]
                if image_dir := source.image_dir or settings.image_dir:
                    folders = [Path(image_dir).expanduser().absolute()]
                row_format = RowFormat(columns, ignored, settings.choice_answer, table.has_filled_nulls)
                self.parts.append(
                    Part(table, source, name, row_format, lane, ImageFinder(folders, settings.allow_urls))
                )
        self.starts = [0, *itertools.accumulate(len(part.table) for part in self.parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def fingerprint(self) -> str:
        """A hash that changes with the tables' contents, their weights or the columns that are read."""
        contents = [(part.table.fingerprint(), self.weights[part.lane], _named_columns(part)) for part in self.parts]
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def files(self) -> list[Path]:
        """The tables that are files, which leaves out hub datasets."""
        return [part.table.path for part in self.parts if isinstance(part.table, FileTable)]

    def place(self, index: int) -> tuple[str, int]:
        """A row's file, and its number there."""
        part, own_index = self._find(index)
        return part.table.name, part.table.row_number(own_index)

    @contextmanager
    def record(self, index: int) -> Iterator[tuple[Any, str, Part]]:
        """The parsed row and its name. A UserError raised while it is in hand comes out naming its file and row."""
        part, own_index = self._find(index)
        file, number = self.place(index)
        try:
            with self._reading:
                record = part.table.record(own_index)
            yield record, f"{file}, row {number}", part
        except RowError:
            raise
        except UnusableVideo as error:
            raise SetAside(file, number, str(error)) from None
        except UserError as error:
            raise BadRow(file, number, str(error)) from None

    @contextmanager
    def reading(self, index: int, as_pair: bool = False) -> Iterator[tuple[Sample, ImageFinder]]:
        """Like `record`, with the row as a Sample."""
        with self.record(index) as (record, name, part):
            sample = (to_pair if as_pair else to_sample)(record, name, part.name, part.row_format)
            yield sample.warned(*part.table.doubts(record)), part.finder

    def _find(self, index: int) -> tuple[Part, int]:
        which = bisect.bisect_right(self.starts, index) - 1
        return self.parts[which], index - self.starts[which]


def _named_columns(part: Part) -> dict[str, Any]:
    """Checkpoints hold a hash of this, and the earliest knew no column of videos."""
    columns = part.row_format.columns
    return columns.model_dump(exclude=None if columns.videos else {"videos"})
