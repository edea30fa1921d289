"""The reader for CSV and TSV data files.

Files may be as spreadsheets save them: with any common separator, a title above the header, and empty rows.
"""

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

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import ANSWER, LIST_COLUMNS, column_key, prompt_keys
from nemo_ext.data.limits import MAX_ROW_BYTES
from nemo_ext.data.tables.storage import Storage
from nemo_ext.data.tables.table import TextTable
from nemo_ext.data.values import parse_if_structured, parse_structure

_HEADER_WITHIN = 30  # the header is looked for in this many lines
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_MISSING_VALUE = re.compile(r"#N/A|#DIV/0!|#NAME\?|#(?:VALUE|REF|NUM|NULL)!|NaN|nan|<NA>|NULL|[Nn]/[Aa]")


class CsvTable(TextTable):
    """A CSV or TSV file whose rows can be read by index.

    Opening the file detects its header and separator, and records the byte range of each row.
    """

    def __init__(self, path: Path, storage: Storage, encoding: str | None, columns: Columns) -> None:
        super().__init__(path, storage, encoding)
        csv.field_size_limit(MAX_ROW_BYTES)
        self._list_keys = {
            *LIST_COLUMNS,
            column_key(columns.images or "images"),
            column_key(columns.videos or "videos"),
        }
        self._answer_keys = {column_key(columns.answer)} if columns.answer else set(ANSWER)
        self._position, self._line = self.start, 0
        self._find_header(prompt_keys(columns))
        spans, start, number = array("q"), self._position, self._line + 1
        try:
            for cells in csv.reader(self._lines(), **self._dialect):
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
        record = {self._header[place]: self._value(self._header[place], cells[place].strip()) for place in named}
        # A first column without a name is pandas' index.
        nameless = [place for place, name in enumerate(self._header[: len(cells)]) if place and not name]
        return record | {f"number {place + 1}": cells[place] for place in nameless if cells[place].strip()}

    def format_warnings(self, record: Any) -> list[str]:
        format_warnings = []
        for name, cell in record.items():
            if not isinstance(cell, str):
                continue
            if self._dialect["delimiter"] == "\t" and "\t" in cell and "\n" in cell:
                format_warnings.append("a cell has tabs and line breaks; a stray quote may have joined two rows")
            if column_key(name) in self._answer_keys and re.fullmatch(r"-?[\d. ]+,\d+", cell):
                format_warnings.append("the answer has a comma in a number; it is kept as text, as written")
            if column_key(name) in self._answer_keys and _MISSING_VALUE.fullmatch(cell):
                format_warnings.append(
                    "the answer looks like a missing value or a spreadsheet's error; it is kept as text"
                )
        return format_warnings

    def _value(self, name: str, cell: str) -> Any:
        """Converts the text of a cell in the column `name` to its value. An empty cell gives None.

        Lists and objects are parsed in the columns that are known to hold them.
        """
        key = column_key(name)
        if cell.startswith(("[", "{")) and (key in self._list_keys or (key == "prompt" and cell.startswith("[{"))):
            try:
                return parse_structure(cell)
            except UserError as error:
                raise UserError(f"the column {name}: {error}") from None
        if key in self._answer_keys:
            # Undo pandas' formatting: 68.0 for 68 in a float column, 5e-05 for 0.00005, and lists in Python syntax.
            if whole := re.fullmatch(r"(-?\d+)\.0", cell):
                return whole[1]
            if re.fullmatch(r"-?\d(\.\d+)?e-\d\d", cell):
                return float(cell)
            if cell.startswith(("['", '["')):
                return parse_if_structured(cell)
        return cell or None

    def _lines(self) -> Iterator[str]:
        """Yields the file's lines, whatever their line endings, and tracks the byte position and line number."""
        file = self.file
        while block := file.readline(MAX_ROW_BYTES):
            for line in _LINE.findall(block) if b"\r" in block[:-2] else [block]:
                self._position, self._line = self._position + len(line), self._line + 1
                yield line.decode(errors="replace")  # a row's encoding is checked when the row is read

    def _find_header(self, prompt_keys: Collection[str]) -> None:
        """Detects the header line and the separator, and moves the file position to just after the header.

        The header must have a prompt column. Among the first lines that do, the one with the most known column names
        wins, because a title above the header may itself be one such word. Raises `UserError` if there is no header.
        """
        known, readings = {*prompt_keys, *self._answer_keys, *self._list_keys}, []
        for line in itertools.islice(self._lines(), _HEADER_WITHIN):
            for delimiter in ",;\t|":
                with suppress(csv.Error):
                    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                    keys = [column_key(cell) for cell in cells if cell.strip()]
                    if set(keys) & set(prompt_keys):
                        score = (len(known.intersection(keys)), -self._line, len(cells))
                        readings.append((score, cells, delimiter, self._position, self._line))
        if not readings:
            raise UserError(
                f"{self.name} has no header with one of the columns {', '.join(prompt_keys)}; "
                "name yours with data.columns.prompt"
            )
        _, self._raw_header, delimiter, self._position, self._line = max(readings)
        self.file.seek(self._position)
        self._header = [cell.strip() for cell in self._raw_header]
        self._dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": True, "strict": True}
        if repeated := [name for name in self._header if name and self._header.count(name) > 1]:
            raise UserError(f"{self.name}, line {self._line}: the column {repeated[0]} appears twice")
