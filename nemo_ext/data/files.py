"""Reads the records of a JSON or JSONL file."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_ext.errors import UserError


def read_records(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each record with its row number: its line in JSONL, its place in a JSON array."""
    if not path.is_file():
        raise UserError(f"the data file {path} does not exist" if not path.exists() else f"{path} is not a file")
    if path.suffix.lower() not in (".json", ".jsonl", ".ndjson"):
        raise UserError(f"{path}: data files must be .json or .jsonl")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text") from None
    # The content decides, since JSONL is often saved as .json and the reverse.
    if text.lstrip().startswith("["):
        yield from enumerate(_parse(text, path, first_line=1), start=1)
        return
    for number, line_text in enumerate(text.split("\n"), start=1):
        if line_text.strip():
            yield number, _parse(line_text, path, first_line=number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise UserError(
            f"{path}, line {first_line + error.lineno - 1}: invalid JSON ({error.msg}); "
            "the file must be one array of rows, or one row on each line"
        ) from None
    except RecursionError:
        raise UserError(f"{path}, line {first_line}: JSON nested too deeply") from None
