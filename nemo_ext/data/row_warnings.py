"""Aggregates the warnings about a dataset's rows, so that each is logged once, with the number of rows it affects."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass

log = logging.getLogger(__name__)

_MOST_KINDS = 200  # bounds the distinct warnings, since every row could have different unread keys
_THE_REST = f"there is something else that was not read, beyond these {_MOST_KINDS} warnings"


@dataclass
class RowWarning:
    """One warning about data that was ignored or reinterpreted, with the number of rows that it affects."""

    message: str
    rows: int  # how many rows have this warning
    first: str  # the name of the first such row

    def describe(self, among: str) -> str:
        """Formats the warning as one line with its row count. `among` names the rows checked, such as "500 rows"."""
        return f"{self.rows} of {among}: {self.message} (first in {self.first})"


class RowWarnings:
    """Collects the distinct warnings about a dataset's rows, in the order first seen, and counts the rows for each."""

    def __init__(self) -> None:
        self._found: dict[str, RowWarning] = {}
        self._logged = 0

    def add(self, row: str, messages: Iterable[str]) -> None:
        """Records the warning `messages` of the dataset row named `row`. A message that is repeated counts once."""
        for message in dict.fromkeys(messages):
            if message not in self._found and len(self._found) >= _MOST_KINDS:
                message = _THE_REST
            self._found.setdefault(message, RowWarning(message, 0, row)).rows += 1

    def all(self) -> list[RowWarning]:
        """Returns the distinct warnings about a dataset's rows, in the order first seen."""
        return list(self._found.values())

    def log_new(self, among: str) -> None:
        """Logs each warning that has not been logged yet. `among` names the rows checked, such as "500 rows"."""
        if len(self._found) > self._logged:
            for warning in self.all()[self._logged :]:
                log.warning("%s", warning.describe(among))
            self._logged = len(self._found)
