"""What every container offers, and what the text formats share."""

import codecs
import hashlib
import json
import os
import shutil
import tempfile
from abc import ABC, abstractmethod
from pathlib import Path
from typing import IO, Any

import numpy as np

from nemo_ext.data.limits import MAX_ROW_BYTES
from nemo_ext.errors import UserError

_HASHED_BLOCK, _HASHED_BLOCKS = 2**20, 256


class Table(ABC):
    name: str  # for messages
    folder: Path  # where its relative image paths start

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def record(self, index: int) -> Any:
        """Raises UserError if the row cannot be parsed."""

    @abstractmethod
    def fingerprint(self) -> str: ...

    def row_number(self, index: int) -> int:
        """What a user would call the row, counting from 1: its line, where it has one."""
        return index + 1

    def blocks(self) -> list[tuple[int, int]]:
        """The rows and bytes of each run of rows that must be read together. No bytes where any row is cheap."""
        return [(len(self), 0)]


class FileTable(Table):
    def __init__(self, path: Path) -> None:
        self.path, self.name, self.folder = path, str(path), path.absolute().parent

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

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.file = _as_utf8(path)
        self.start = len(codecs.BOM_UTF8) * (self.file.read(3) == codecs.BOM_UTF8)
        self.file.seek(self.start)

    def __len__(self) -> int:
        return len(self.spans)

    def row_number(self, index: int) -> int:
        return int(self.spans[index, 2])

    def text(self, index: int) -> str:
        start, stop, _ = self.spans[index].tolist()
        if stop - start > MAX_ROW_BYTES:
            raise UserError(f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB")
        try:
            return os.pread(self.file.fileno(), stop - start, start).decode()
        except UnicodeDecodeError:
            raise UserError("the row is not UTF-8 text; save the file as UTF-8") from None


def _as_utf8(path: Path) -> IO[bytes]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))
    if encoding.startswith("utf-8"):
        return path.open("rb")
    copy = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the table
    try:
        with path.open(encoding=encoding, newline="") as source:
            shutil.copyfileobj(source, codecs.getwriter("utf-8")(copy))
    except UnicodeError:
        raise UserError(f"{path} starts like {encoding} text, but is not") from None
    copy.seek(0)
    return copy
