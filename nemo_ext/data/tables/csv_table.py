"""CSV and TSV, as spreadsheets save them: any common separator, a title above the header, empty rows."""

import ast
import csv
import io
import itertools
import re
from array import array
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from nemo_ext.data.columns import LIST_COLUMNS, column_key
from nemo_ext.data.limits import MAX_ROW_BYTES
from nemo_ext.data.tables.json_table import parse_json
from nemo_ext.data.tables.table import TextTable
from nemo_ext.errors import UserError

_HEADER_WITHIN = 30  # lines
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")


class CsvTable(TextTable):
    """`prompt_keys` tell the header from whatever stands above it."""

    def __init__(self, path: Path, prompt_keys: Collection[str], list_keys: Collection[str] = ()) -> None:
        super().__init__(path)
        csv.field_size_limit(MAX_ROW_BYTES)
        self._list_keys = {*LIST_COLUMNS, *list_keys}
        self._position, self._line = self.start, 0
        lines = self._lines()
        self._find_header(lines, prompt_keys)
        spans, start, number = array("q"), self._position, self._line + 1
        try:
            for cells in csv.reader(lines, **self._dialect):
                if any(map(str.strip, cells)) and cells != self._raw_header:
                    spans.extend((start, self._position, number))
                start, number = self._position, self._line + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {number}: {error}; check the quotes in that row") from None
        self.spans = np.frombuffer(spans, np.int64).reshape(-1, 3)

    def record(self, index: int) -> dict[str, Any]:
        cells = next(csv.reader(io.StringIO(self.text(index), newline=None), **self._dialect))
        named = [place for place, name in enumerate(self._header) if name]
        if len(cells) <= named[-1] or any(map(str.strip, cells[len(self._header) :])):
            raise UserError(f"the row has {len(cells)} cells and the header {len(self._header)}; check its quotes")
        return {self._header[place]: self._value(self._header[place], cells[place].strip()) for place in named}

    def _value(self, name: str, cell: str) -> Any:
        """Lists and objects are written as JSON, or by pandas as Python."""
        key = column_key(name)
        if cell.startswith(("[", "{")) and (key in self._list_keys or (key == "prompt" and cell.startswith("[{"))):
            try:
                return parse_json(cell)
            except UserError as error:
                with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                    # numpy prints a list without commas, and Python would join its strings into one.
                    return ast.literal_eval(re.sub(r"(?<=['}])\s+(?=['{])", ", ", cell) if "," not in cell else cell)
                raise UserError(f"the column {name}: {error}") from None
        return cell or None

    def _lines(self) -> Iterator[str]:
        while block := self.file.readline(MAX_ROW_BYTES):
            for line in _LINE.findall(block) if b"\r" in block[:-2] else [block]:
                self._position, self._line = self._position + len(line), self._line + 1
                yield line.decode(errors="replace")  # a row's encoding is checked when the row is read

    def _find_header(self, lines: Iterator[str], prompt_keys: Collection[str]) -> None:
        for line in itertools.islice(lines, _HEADER_WITHIN):
            readings = []
            for delimiter in ",;\t|":
                with suppress(csv.Error):
                    readings.append(
                        (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []), delimiter)
                    )
            readings = [
                (cells, mark) for cells, mark in readings if any(column_key(cell) in prompt_keys for cell in cells)
            ]
            if readings:
                self._raw_header, delimiter = max(readings, key=lambda reading: len(reading[0]))
                self._header = [cell.strip() for cell in self._raw_header]
                self._dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
                if repeated := [name for name in self._header if name and self._header.count(name) > 1]:
                    raise UserError(f"{self.name}, line {self._line}: the column {repeated[0]} appears twice")
                return
        raise UserError(
            f"{self.name} has no header with one of the columns {', '.join(prompt_keys)}; "
            "name yours with data.columns.prompt"
        )
