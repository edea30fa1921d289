"""The open files behind a dataset's tables. There are few of them, however many shards it has."""

import os
import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO

from nemo_ext.core.errors import RunError

SPOOL_NAME = "a temporary copy of the data (TMPDIR says where that goes)"
_MOST_OPEN = 64


class Storage:
    """It is used by one thread at a time."""

    def __init__(self) -> None:
        self._open: dict[Path, IO[bytes]] = {}  # the one used last is last
        self._sizes: dict[Path, int] = {}

    def open(self, path: Path) -> IO[bytes]:
        """The file, which may be closed by a later call."""
        file = self._open.pop(path, None)
        if file is None:
            file = path.open("rb")
            size = os.fstat(file.fileno()).st_size
            if self._sizes.setdefault(path, size) != size:
                raise RunError(f"{path} changed while it was being read")
        self._open[path] = file
        if len(self._open) > _MOST_OPEN:
            self._open.pop(next(iter(self._open))).close()
        return file

    @cached_property
    def spool(self) -> IO[bytes]:
        """One temporary file that all tables append their copies to. It has no name, so a kill leaves nothing."""
        return tempfile.TemporaryFile()
