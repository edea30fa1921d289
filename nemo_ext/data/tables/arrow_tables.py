"""Readers for the Arrow-based data formats: Parquet files and Hugging Face Hub datasets."""

import bisect
import itertools
import os
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import column_key
from nemo_ext.data.tables.storage import SPOOL_NAME, Storage
from nemo_ext.data.tables.table import FileTable, Table
from nemo_ext.system.disk import writing_to

_BATCH_ROWS = 32


class ParquetTable(FileTable):
    """A Parquet file whose rows can be read by index.

    Parquet cannot read a single row. So the first time a row group is used, it is copied to a temporary file in small
    Arrow batches, which can be read one at a time.
    """

    has_filled_nulls = True

    def __init__(self, path: Path, storage: Storage) -> None:
        super().__init__(path, storage)
        try:
            metadata = pq.read_metadata(path)
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{path} is not a readable parquet file: {error}") from None
        groups = map(metadata.row_group, range(metadata.num_row_groups))
        self._blocks = [(group.num_rows, group.total_byte_size) for group in groups]
        self._starts = [0, *itertools.accumulate(rows for rows, _ in self._blocks)]
        # For each copied row group: the first row of each batch, and its byte offset in the temporary file.
        self._spooled: dict[int, tuple[list[int], list[int]]] = {}

    def __len__(self) -> int:
        return self._starts[-1]

    def blocks(self) -> list[tuple[int, int]]:
        return self._blocks

    def record(self, index: int) -> Any:
        group = bisect.bisect_right(self._starts, index) - 1
        try:
            rows, offsets = self._spooled.get(group) or self._copy(group)
            batch = bisect.bisect_right(rows, index) - 1
            data = os.pread(self._storage.spool.fileno(), offsets[batch + 1] - offsets[batch], offsets[batch])
            return _as_record(pa.ipc.open_stream(data).read_next_batch().slice(index - rows[batch], 1))
        except (OSError, ValueError, OverflowError, IndexError, pa.ArrowException) as error:
            raise UserError(f"the parquet data cannot be read: {error}") from None

    def column(self, key: str) -> dict[int, Any]:
        try:
            with pq.ParquetFile(self.path) as file:
                return _first_column(file.read(_spellings(key, file.schema_arrow.names)), len(self))
        except (OSError, pa.ArrowException) as error:
            raise UserError(f"{self.name}: the parquet data cannot be read: {error}") from None

    def _copy(self, group: int) -> tuple[list[int], list[int]]:
        """Copies a Parquet row group to a temporary file, as small Arrow batches that can be read one at a time.

        Returns the row and byte boundaries of the batches.
        """
        spool = self._storage.spool
        rows, offsets = [self._starts[group]], [spool.seek(0, os.SEEK_END)]
        with writing_to(SPOOL_NAME), pq.ParquetFile(self.path, buffer_size=2**20, pre_buffer=False) as file:
            for batch in file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False):
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), batch.schema) as writer:
                    writer.write_batch(batch)
                rows.append(rows[-1] + len(batch))
                offsets.append(offsets[-1] + spool.write(sink.getvalue()))
            spool.flush()
        self._spooled[group] = rows, offsets
        return rows, offsets


class HubTable(Table):
    """One split of a Hugging Face dataset, loaded with the `datasets` library, whose rows can be read by index.

    `name` has the form `repository[:config][@split]`, and the split defaults to `train`. The repository may also be a
    local folder laid out like a Hub dataset.

    `revisions` has the commit to load for some repositories. Of any other the newest is loaded, and added to it.
    """

    has_filled_nulls = True

    def __init__(self, name: str, revisions: dict[str, str]) -> None:
        repository, _, split = name.rpartition("@") if "@" in name else (name, "", "train")
        repository, _, config = repository.partition(":")
        self.name, self.folder = name, Path(repository if os.path.isdir(repository) else ".").absolute()
        revision = revisions.get(repository)
        try:
            builder = _builder(repository, config or None, revision)
            builder.download_and_prepare()
            self._rows = builder.as_dataset(split)
        except Exception as error:  # the library raises many unrelated types
            reason = (str(error).strip() or repr(error)).splitlines()[0]
            what = f"at the run's revision {revision}" if revision else "as a dataset"
            raise UserError(f"{name} is not a file here, and could not be loaded {what}: {reason}") from None
        if builder.repo_id:  # a local folder has none
            revisions[repository] = builder.hash

    def __len__(self) -> int:
        return len(self._rows)

    def record(self, index: int) -> Any:
        return _as_record(self._rows.data.slice(index, 1))  # reading the Arrow data leaves images undecoded

    def column(self, key: str) -> dict[int, Any]:
        return _first_column(self._rows.data.table.select(_spellings(key, self._rows.column_names)), len(self))

    def fingerprint(self) -> str:
        return self._rows._fingerprint


def _builder(repository: str, config: str | None, revision: str | None) -> Any:
    """Returns the `datasets` library's builder of a dataset. For one on the Hub, its `hash` is the commit."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache

    builder = datasets.load_dataset_builder(repository, config, revision=revision)
    if not (revision and isinstance(builder, Cache)):
        return builder
    # Without the Hub, as in a Slurm job, the library ignores the revision and takes the newest that it has cached.
    return Cache(
        repo_id=repository,
        dataset_name=builder.dataset_name,
        config_name=builder.config.name,
        version=str(builder.config.version),
        hash=revision,
    )


def _spellings(key: str, names: list[str]) -> list[str]:
    """Returns those of a table's column names that stand for `key`."""
    return [name for name in names if column_key(name) == key]


def _first_column(table: pa.Table, rows: int) -> dict[int, Any]:
    """Returns the values of a table's first column by row, or None for each of `rows` rows if it has no column."""
    return dict(enumerate(table.column(0).to_pylist())) if table.num_columns else dict.fromkeys(range(rows))


def _as_record(row: pa.RecordBatch | pa.Table) -> dict[str, Any]:
    """Converts an Arrow table or batch of one row to a dict.

    A float32 value keeps its shortest decimal form: 0.72, where converting to float64 would give 0.7200000286102295.
    """
    (record,) = row.to_pylist()
    for name, kind in zip(row.schema.names, row.schema.types, strict=True):
        if kind == pa.float32() and record[name] is not None:
            record[name] = float(str(np.float32(record[name])))
    return record
