"""Counts the rows that each warning is about."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

log = logging.getLogger(__name__)

_MOST_KINDS = 200  # each row may have keys of its own
_THE_REST = f"there is something else that was not read, beyond these {_MOST_KINDS} warnings"


@dataclass
class RowWarning:
    """Something that was not read as written."""

    message: str
    rows: int
    first: str  # the first row that it was found in

    def describe(self, among: str) -> str:
        """One line, with the count."""
        return f"{self.rows} of {among}: {self.message} (first in {self.first})"


class RowWarnings:
    """The warnings of a dataset's rows, in the order in which they were first met."""

    def __init__(self) -> None:
        self._found: dict[str, RowWarning] = {}
        self._logged = 0

    def add(self, row: str, messages: Iterable[str]) -> None:
        """Counts a row once for each of its warnings."""
        for message in dict.fromkeys(messages):
            if message not in self._found and len(self._found) >= _MOST_KINDS:
                message = _THE_REST
            self._found.setdefault(message, RowWarning(message, 0, row)).rows += 1

    def all(self) -> list[RowWarning]:
        """Each warning once."""
        return list(self._found.values())

    def log_new(self, among: str) -> None:
        """Logs those that have not been logged yet."""
        if len(self._found) > self._logged:
            for warning in self.all()[self._logged :]:
                log.warning("%s", warning.describe(among))
            self._logged = len(self._found)
