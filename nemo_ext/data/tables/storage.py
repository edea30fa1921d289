"""Manages the open files of a dataset, so that only a few are open however many shards it has."""

import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO

SPOOL_NAME = "a temporary copy of the data (TMPDIR says where that goes)"
_MOST_OPEN = 64


class Storage:
    """The open files that a dataset's file readers share: the most recently used data files, and one temporary file.

    The class is not thread-safe.
    """

    def __init__(self) -> None:
        self._open: dict[Path, IO[bytes]] = {}  # least recently used first

    def open(self, path: Path) -> IO[bytes]:
        """Returns `path` opened for binary reading, reusing the file object if it is still open.

        A later call may close the file, so do not keep it.
        """
        file = self._open[path] = self._open.pop(path) if path in self._open else path.open("rb")
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return file

    @cached_property
    def spool(self) -> IO[bytes]:
        """The temporary file to which a dataset's file readers append converted copies of their data.

        The copies are text re-encoded as UTF-8, and Parquet row groups split into small batches. The file has no name,
        so nothing is left on disk if the process is killed.
        """
        return tempfile.TemporaryFile()
