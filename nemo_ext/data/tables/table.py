"""The base classes of the data file readers: `Table`, `FileTable` for local files, and `TextTable` for JSON and CSV."""

import codecs
import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import Fields
from nemo_ext.data.limits import MAX_ROW_BYTES
from nemo_ext.data.tables.storage import SPOOL_NAME, Storage
from nemo_ext.system.disk import writing_to

_HASHED_BLOCK, _HASHED_BLOCKS = 2**20, 256
_ENCODING_ADVICE = "name the file's encoding in data.encoding (Excel often writes cp1252), or save it as UTF-8"


class DataChanged(UserError):
    """Raised when a data file has changed since it was opened. No one row is at fault, so it cannot be skipped."""


class Table(ABC):
    """The base class for a data file or Hugging Face dataset whose rows can be read by index."""

    name: str  # names the table in error messages
    folder: Path  # relative image paths are resolved from here
    has_filled_nulls = False  # whether objects are padded with other rows' keys as nulls, as in Arrow

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> Any:
        """Reads and parses the row at `index`, usually into a dict. Raises `UserError` if it cannot be parsed."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Returns a hash of the data file or dataset, so that a resumed run can tell whether it has changed."""

    def column(self, key: str) -> dict[int, Any]:
        """Returns each row's value in the column `key`, or None, by the row's index. Unreadable rows are left out."""
        values = {}
        for index in range(len(self)):
            with suppress(UserError):
                values[index] = Fields(self.record(index)).peek(key)
        return values

    def require_unchanged(self) -> None:  # noqa: B027
        """Raises `DataChanged` if the rows are no longer where they were when the table was opened."""

    def format_warnings(self, record: Any) -> list[str]:
        """Returns warnings about values in a parsed row that the file format may have corrupted.

        An example is a stray quote that joins two rows of a TSV file.
        """
        return []

    def row_number(self, index: int) -> int:
        """Returns the number by which error messages name the row at `index`.

        The number counts from 1. In CSV and JSON Lines files it is the row's line number.
        """
        return index + 1

    def blocks(self) -> list[tuple[int, int]]:
        """Returns the row count and byte size of each block of rows that must be read together, in order.

        A Parquet row group is such a block. A reader that can read any row cheaply returns one block with a size of 0.
        Shuffling uses the blocks to limit how much is read at once.
        """
        return [(len(self), 0)]


class FileTable(Table):
    """The base class for a reader of one local data file. Relative image paths are resolved from the file's folder."""

    def __init__(self, path: Path, storage: Storage) -> None:
        self.path, self.name, self.folder = path.absolute(), str(path), path.absolute().parent
        self._storage, self._stamp = storage, self._size_and_time()
        self._fingerprint: str | None = None

    def require_unchanged(self) -> None:
        """Raises `DataChanged` if the file's size or time has changed, unless its contents are known to be the same.

        They are known once `fingerprint` has hashed all of them, so merely touching or copying such a file is harmless.
        """
        if (stamp := self._size_and_time()) == self._stamp:
            return
        is_hashed_whole = stamp and self._fingerprint and stamp[0] <= _HASHED_BLOCK * _HASHED_BLOCKS
        if not (is_hashed_whole and self._hash() == self._fingerprint):
            raise DataChanged(
                f"{self.name} was {'changed' if stamp else 'removed'} while it was being read. Put it back as it was "
                "to go on, and write new data to another file"
            )
        self._stamp = stamp

    def _size_and_time(self) -> tuple[int, int] | None:
        """Returns the file's size and the time of its last change, or None if it is gone."""
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns

    def fingerprint(self) -> str:
        """Returns a SHA-256 hash of the file's size and contents.

        Of a file larger than 256 MiB, only about 256 MiB are hashed, in evenly spaced blocks.
        """
        self.require_unchanged()
        self._fingerprint = self._fingerprint or self._hash()
        return self._fingerprint

    def _hash(self) -> str:
        size = self.path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with self.path.open("rb") as file:
            for offset in range(0, size, max(_HASHED_BLOCK, size // _HASHED_BLOCKS)):
                digest.update(os.pread(file.fileno(), _HASHED_BLOCK, offset))
        return digest.hexdigest()


class TextTable(FileTable):
    """The base class for a text data file, JSON or CSV, in which each row is a range of bytes.

    A file that is not plain UTF-8 is first converted into a temporary file, and its rows are read from there.
    """

    spans: np.ndarray  # [rows, 3]: first byte, last byte + 1, row number

    def __init__(self, path: Path, storage: Storage, encoding: str | None) -> None:
        """Opens a JSON or CSV file, converting it to UTF-8 if necessary.

        `encoding` is that of a file whose first bytes do not show its encoding, as a byte order mark does. None stands
        for UTF-8.

        A subclass must index its rows straight away. Converted text is appended to a temporary file that all the
        dataset's readers share, so it runs to that file's end only until the next data file is opened.
        """
        super().__init__(path, storage)
        with path.open("rb") as file:
            shown = json.detect_encoding(file.read(4))
        encoding = encoding if encoding and shown == "utf-8" else shown
        self._is_copied = encoding != "utf-8"
        self.start = self._copy_as_utf8(encoding) if self._is_copied else 0
        self.file.seek(self.start)

    @property
    def file(self) -> IO[bytes]:
        """The open file from which rows are read: the data file, or a temporary file if it was converted to UTF-8."""
        return self._storage.spool if self._is_copied else self._storage.open(self.path)

    def __len__(self) -> int:
        return len(self.spans)

    def row_number(self, index: int) -> int:
        return int(self.spans[index, 2])

    def text(self, index: int) -> str:
        """Returns the unparsed text of the row at `index`. Raises `UserError` if it is too large or not UTF-8."""
        start, stop, _ = self.spans[index].tolist()
        if stop - start > MAX_ROW_BYTES:
            raise UserError(f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
        try:
            return os.pread(self.file.fileno(), stop - start, start).decode("utf-8-sig")  # a row may have a BOM
        except UnicodeDecodeError:
            raise UserError(f"the row is not UTF-8 text; {_ENCODING_ADVICE}") from None

    def _copy_as_utf8(self, encoding: str) -> int:
        """Appends a UTF-8 copy of the data file to the dataset's temporary file. Returns the copy's byte offset."""
        spool = self._storage.spool
        start = spool.seek(0, os.SEEK_END)
        errors = "surrogateescape"  # invalid bytes are copied as they are, so that only their rows are refused
        try:
            with writing_to(SPOOL_NAME), self.path.open(encoding=encoding, errors=errors, newline="") as source:
                shutil.copyfileobj(source, codecs.getwriter("utf-8")(spool, errors))
                spool.flush()
        except UnicodeError:
            raise UserError(f"{self.name} is not {encoding} text; {_ENCODING_ADVICE}") from None
        return start
