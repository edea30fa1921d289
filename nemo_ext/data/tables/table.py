"""What every container offers, and what the text formats share."""

import codecs
import hashlib
import json
import os
import shutil
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO, Any

import numpy as np

from nemo_ext.core.errors import UserError
from nemo_ext.data.limits import MAX_ROW_BYTES
from nemo_ext.data.tables.storage import SPOOL_NAME, Storage
from nemo_ext.system.atomic import writing_to

_HASHED_BLOCK, _HASHED_BLOCKS = 2**20, 256
_ENCODING_ADVICE = "name the file's encoding in data.encoding (Excel often writes cp1252), or save it as UTF-8"


class Table(ABC):
    """Records that can be read by index, whatever holds them."""

    name: str  # for messages
    folder: Path  # where its relative image paths start
    has_filled_nulls = False  # whether an object's keys include those of other rows, with null

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> Any:
        """Raises UserError if the row cannot be parsed."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Identifies the contents, so that a resumed run can tell if they have changed."""

    def doubts(self, record: Any) -> list[str]:
        """Warnings about how the container may have garbled this row."""
        return []

    def row_number(self, index: int) -> int:
        """What a user would call the row, counting from 1: its line, where it has one."""
        return index + 1

    def blocks(self) -> list[tuple[int, int]]:
        """The rows and bytes of each run of rows that must be read together. No bytes where any row is cheap."""
        return [(len(self), 0)]


class FileTable(Table):
    """One local file, whose relative image paths start from its folder."""

    def __init__(self, path: Path, storage: Storage) -> None:
        self.path, self.name, self.folder = path.absolute(), str(path), path.absolute().parent
        self._storage = storage

    def fingerprint(self) -> str:
        """All of a file up to 256 MiB; of a larger one, its size and that much, evenly spread."""
        size = self.path.stat().st_size
        digest = hashlib.sha256(str(size).encode())
        with self.path.open("rb") as file:
            for offset in range(0, size, max(_HASHED_BLOCK, size // _HASHED_BLOCKS)):
                digest.update(os.pread(file.fileno(), _HASHED_BLOCK, offset))
        return digest.hexdigest()


class TextTable(FileTable):
    """Rows are spans of a UTF-8 file."""

    spans: np.ndarray  # [rows, 3]: first byte, last byte + 1, row number

    def __init__(self, path: Path, storage: Storage, encoding: str | None) -> None:
        """Leaves `file` at the start of the text, which runs to its end until the next table is opened."""
        super().__init__(path, storage)
        with path.open("rb") as file:
            by_its_mark = json.detect_encoding(file.read(4))
        self._is_copied = encoding is not None or not by_its_mark.startswith("utf-8")
        self.start = self._copy_as_utf8(encoding or by_its_mark) if self._is_copied else 0
        self.file.seek(self.start)
        if self.file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8:
            self.start += len(codecs.BOM_UTF8)
        self.file.seek(self.start)

    @property
    def file(self) -> IO[bytes]:
        """What the spans point into: the file itself, or the spool if it was copied there."""
        return self._storage.spool if self._is_copied else self._storage.open(self.path)

    def __len__(self) -> int:
        return len(self.spans)

    def row_number(self, index: int) -> int:
        return int(self.spans[index, 2])

    def text(self, index: int) -> str:
        """One row, unparsed. Raises UserError if it is too large or not UTF-8."""
        start, stop, _ = self.spans[index].tolist()
        if stop - start > MAX_ROW_BYTES:
            raise UserError(f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
        try:
            return os.pread(self.file.fileno(), stop - start, start).decode()
        except UnicodeDecodeError:
            raise UserError(f"the row is not UTF-8 text; {_ENCODING_ADVICE}") from None

    def _copy_as_utf8(self, encoding: str) -> int:
        """Returns where the copy starts."""
        spool = self._storage.spool
        start = spool.seek(0, os.SEEK_END)
        try:
            with writing_to(SPOOL_NAME), self.path.open(encoding=encoding, newline="") as source:
                shutil.copyfileobj(source, codecs.getwriter("utf-8")(spool))
                spool.flush()
        except UnicodeError:
            raise UserError(f"{self.name} is not {encoding} text; {_ENCODING_ADVICE}") from None
        return start
