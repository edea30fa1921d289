"""The reader for JSON data files: a JSON array, JSON Lines, or a sequence of objects that each span several lines."""

import json
import re
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.core.errors import UserError
from nemo_ext.data.limits import MAX_ROW_BYTES
from nemo_ext.data.tables.storage import Storage
from nemo_ext.data.tables.table import TextTable
from nemo_ext.data.values import parse_json

_WINDOW = 2**22  # bytes read at a time
_SPACE = re.compile(r"[ \t\r\n]*")


class JsonTable(TextTable):
    """A JSON or JSON Lines file whose rows can be read by index.

    A file that holds one array normally has a row for each element. Pass `item_keys` if a row is itself a list of
    objects with one of them. A file that holds just one such list is then read as a single row.
    """

    def __init__(self, path: Path, storage: Storage, encoding: str | None, item_keys: tuple[str, ...] = ()) -> None:
        super().__init__(path, storage, encoding)
        is_in_lines = self._has_a_value_on_each_line()
        self.file.seek(self.start)
        self.spans = np.frombuffer(self._lines() if is_in_lines else self._values(), np.int64).reshape(-1, 3)
        if item_keys and not is_in_lines and len(self) and self._starts_with_an_item(item_keys):
            self.spans = np.array([[self.start, self.file.tell(), 1]])

    def _has_a_value_on_each_line(self) -> bool:
        """Whether the file is JSON Lines, judging by its first two lines that are not blank.

        Returns False for a single array, and for objects that span several lines. The file's suffix is no guide, since
        either suffix may hold any of these.
        """
        opens, closes = self._ends_of_line()
        next_opens, _ = self._ends_of_line()
        if opens == b"[":
            return closes == b"]" and next_opens == b"["
        return not (opens == b"{" and closes != b"}" and next_opens == b'"')

    def _ends_of_line(self) -> tuple[bytes, bytes]:
        """Reads the next line that is not blank, and returns its first and last characters, ignoring white space.

        Reading stops at the size limit of a row if the line is longer.
        """
        first, last, size = b"", b"", 0
        while size <= MAX_ROW_BYTES and (piece := self.file.readline(_WINDOW)):
            if content := piece.strip():
                first, last, size = first or content[:1], content[-1:], size + len(piece)
            if first and piece.endswith(b"\n"):
                break
        return first, last

    def _starts_with_an_item(self, keys: tuple[str, ...]) -> bool:
        """Whether the JSON file's first row is an object that has one of `keys`."""
        first = self.record(0)
        return isinstance(first, dict) and any(key in first for key in keys)

    def record(self, index: int) -> Any:
        return parse_json(self.text(index))

    def _lines(self) -> array:
        """Indexes a JSON Lines file. Returns each row's start byte, end byte and line number, in one flat array."""
        spans, start, number = array("q"), self.start, 0
        file = self.file
        while piece := file.readline(_WINDOW):
            is_blank, size, number = piece.isspace(), len(piece), number + 1
            while not piece.endswith(b"\n") and (piece := file.readline(_WINDOW)):
                is_blank, size = is_blank and piece.isspace(), size + len(piece)
            if not is_blank:
                spans.extend((start, start + size, number))
            start += size
        return spans

    def _values(self) -> array:
        """Indexes a file that holds a JSON array or a sequence of JSON values.

        Returns each row's start byte, end byte and row number, in one flat array.
        """
        spans, scanner = array("q"), _JsonScanner(self)
        in_array = scanner.take("[")
        while scanner.peek() and not (in_array and scanner.peek() == "]"):
            spans.extend((*scanner.value(), len(spans) // 3 + 1))
            if in_array and not scanner.take(",") and scanner.peek() not in ("]", ""):
                raise scanner.error("expected a comma between rows")
        if in_array and not scanner.take("]"):
            raise scanner.error("the array never closes; the file may be cut short")
        if scanner.peek():
            raise scanner.error("there is more after the array")
        return spans


class _JsonScanner:
    """Scans a JSON file for the byte ranges of its values, holding only a part of the file in memory.

    The text is decoded as Latin-1, in which each byte is one character, so character offsets are also byte offsets.
    """

    def __init__(self, table: JsonTable) -> None:
        self._table, self._text, self._at = table, "", 0
        self._offset, self._lines = table.start, 1
        self._decode = json.JSONDecoder(parse_int=str).raw_decode

    def peek(self) -> str:
        """Skips white space and returns the next character without consuming it, or "" at the end of the file."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._extend():
                return self._text[self._at : self._at + 1]

    def take(self, character: str) -> bool:
        """Consumes the next character after any white space if it is `character`, and returns whether it was."""
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> tuple[int, int]:
        """Consumes one JSON value and returns its start and end byte offsets. Raises `UserError` if it is invalid."""
        while True:
            try:
                start, (_, self._at) = self._at, self._decode(self._text, self._at)
                return self._offset + start, self._offset + self._at
            except RecursionError:
                raise self.error("the row is nested too deeply") from None
            except json.JSONDecodeError as error:
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                if is_cut and len(self._text) - self._at > MAX_ROW_BYTES:
                    raise self.error(f"the row is larger than the limit of {MAX_ROW_BYTES >> 20} MiB") from None
                if not is_cut or not self._extend():
                    self._at = error.pos
                    raise self.error(f"invalid JSON ({error.msg})") from None

    def error(self, reason: str) -> UserError:
        """Returns a `UserError` that gives `reason` with the file's name and the current line number."""
        line = self._lines + self._text.count("\n", 0, self._at)
        return UserError(f"{self._table.name}, line {line}: {reason}")

    def _extend(self) -> bool:
        """Reads more of the file, and drops the text that has been consumed. Returns False at the end of the file."""
        more = self._table.file.read(max(_WINDOW, len(self._text) - self._at)).decode("latin-1")
        if more:
            self._offset, self._lines = self._offset + self._at, self._lines + self._text.count("\n", 0, self._at)
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)
