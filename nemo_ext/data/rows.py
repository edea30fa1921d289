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

from nemo_ext.config.data import Columns, Data, Source
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.records import to_sample
from nemo_ext.data.sample import Sample
from nemo_ext.data.tables.opening import open_tables
from nemo_ext.data.tables.table import FileTable, Table
from nemo_ext.errors import UserError


class BadRow(UserError):
    def __init__(self, file: str, row: int, reason: str) -> None:
        super().__init__(f"{file}, row {row}: {reason}")
        self.file, self.row, self.reason = file, row, reason


@dataclass(frozen=True)
class Part:
    """One table, and the source that it belongs to."""

    table: Table
    source: Source
    name: str  # for metrics
    columns: Columns
    lane: int  # parts of one lane are shuffled together
    finder: ImageFinder


class Rows:
    def __init__(self, sources: list[Source], settings: Data) -> None:
        self.name = ", ".join(source.path for source in sources)
        is_weighted = any(source.weight is not None for source in sources)
        self.weights = [source.weight or 1.0 for source in sources] if is_weighted else [1.0]
        self.parts: list[Part] = []
        self._reading = threading.Lock()  # tables keep open files and caches
        for lane, source in enumerate(sources):
            name = source.name or Path(source.path.partition("@")[0].split("*")[0]).stem or "data"
            columns = source.columns or settings.columns
            tables = [table for table in open_tables(source.path, columns) if len(table)]
            if not tables:
                raise UserError(f"{source.path} has no rows")
            for table in tables:
                folders = [table.folder, table.folder.parent, table.folder / "png", table.folder / "images"]
                if image_dir := source.image_dir or settings.image_dir:
                    folders = [Path(image_dir).expanduser().absolute()]
                self.parts.append(
                    Part(table, source, name, columns, lane * is_weighted, ImageFinder(folders, settings.allow_urls))
                )
        self.starts = [0, *itertools.accumulate(len(part.table) for part in self.parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def fingerprint(self) -> str:
        contents = [
            (part.table.fingerprint(), self.weights[part.lane], part.columns.model_dump()) for part in self.parts
        ]
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def files(self) -> list[Path]:
        return [part.table.path.absolute() for part in self.parts if isinstance(part.table, FileTable)]

    @contextmanager
    def record(self, index: int) -> Iterator[tuple[Any, str, Part]]:
        """The parsed row and its name. A UserError raised while it is in hand comes out naming its file and row."""
        which = bisect.bisect_right(self.starts, index) - 1
        table, index = self.parts[which].table, index - self.starts[which]
        try:
            with self._reading:
                record = table.record(index)
            yield record, f"{table.name}, row {table.row_number(index)}", self.parts[which]
        except UserError as error:
            raise BadRow(table.name, table.row_number(index), str(error)) from None

    @contextmanager
    def reading(self, index: int) -> Iterator[tuple[Sample, ImageFinder]]:
        with self.record(index) as (record, name, part):
            yield to_sample(record, name, part.name, part.columns), part.finder
