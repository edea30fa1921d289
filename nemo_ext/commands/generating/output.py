"""The resumable JSONL file that `nemo-ext generate` writes.

Lines are appended a whole batch of rows at a time, and a hidden file beside the output records the progress. A command
that was killed can therefore continue without repeating a row.
"""

import fcntl
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from nemo_ext.core.errors import UserError
from nemo_ext.system.atomic import write_atomically
from nemo_ext.system.disk import writing_to


class Progress(BaseModel):
    """How far `nemo-ext generate` has got with an output file, and the totals so far.

    The record is stored only after the lines that it counts are on disk.
    """

    format_version: Literal[1] = 1
    identity: dict[str, str]  # hashes of the inputs that determine the output, by their names in error messages
    size: int = 0  # the number of bytes of the output file that are complete
    rows: int = 0  # the number of input rows that have been dealt with
    unusable: int = 0  # how many of those rows could not be used
    answers: int = 0
    failed: int = 0  # answers without a reward
    reward_sum: float = 0.0
    lines: int = 0  # in the output file
    is_finished: bool = False


class Output:
    """A JSONL output file that can be continued after an interruption. Use it in a `with` block.

    Entering the block locks the file, loads `progress`, and cuts off whatever was written after the progress was last
    stored. That raises UserError if the file was begun with another `identity`, which holds hashes of the inputs that
    determine the output.
    """

    def __init__(self, path: Path, identity: dict[str, str]) -> None:
        self._path, self._identity = path, identity
        self._progress_file = path.with_name(f".{path.name}.progress")

    def __enter__(self) -> Self:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        is_new = not self._path.exists()
        self._file = self._path.open("ab")
        try:
            self._lock()
            self.progress = Progress(identity=self._identity) if is_new else self._stored_progress()
            if not self.progress.is_finished:
                self._file.truncate(self.progress.size)
                self.append([])
        except BaseException:
            self._file.close()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def append(self, lines: Sequence[dict[str, Any]]) -> None:
        """Appends lines to the output file, and then stores `progress`, the counts from which an interrupted job
        resumes.

        The caller must first have added these lines' rows and answers to the counts in `progress`.
        """
        content = "".join(json.dumps(line, default=str) + "\n" for line in lines).encode()
        with writing_to(self._path, len(content)):
            self._file.write(content)
            self._file.flush()
            os.fsync(self._file.fileno())
        self.progress.size += len(content)
        self.progress.lines += len(lines)
        write_atomically(self._progress_file, self.progress.model_dump_json())

    def _lock(self) -> None:
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"another command is writing to {self._path}") from None

    def _stored_progress(self) -> Progress:
        """Reads how far an earlier `nemo-ext generate` got with this output file.

        Raises UserError if the file cannot be continued.
        """
        path, size = self._path, self._path.stat().st_size
        if not self._progress_file.exists():
            if size:
                raise UserError(f"{path} already exists, and is not this command's output; choose another --out")
            return Progress(identity=self._identity)
        try:
            progress = Progress.model_validate_json(self._progress_file.read_bytes())
        except ValidationError:
            raise UserError(f"{self._progress_file} is damaged, or from a later release") from None
        if not (size or progress.rows):  # nothing was written yet, so the user may change the settings
            return Progress(identity=self._identity)
        if changed := [key for key, value in self._identity.items() if progress.identity.get(key) != value]:
            raise UserError(f"{' and '.join(changed)} changed since {path} was begun; choose another --out")
        if size < progress.size and not progress.is_finished:
            raise UserError(f"{path} has lost lines since it was written; choose another --out")
        return progress
