"""Helpers for JSON files and output paths, which raise a clear UserError when the user's path is wrong."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from nemo_ext.core.errors import UserError
from nemo_ext.system.atomic import atomic_file

_LONGEST_LINE = 2**26


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file. Raises UserError if the file is missing or holds anything else."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path.parent} has no {path.name}") from None
    except ValueError as error:
        raise UserError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} does not hold a JSON object")
    return content


def write_json(path: Path, content: Any) -> None:
    """Writes `content` to a file as indented JSON. The write is not atomic."""
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def require_empty(folder: Path, purpose: str) -> None:
    """Raises UserError unless `folder` is missing or empty. `purpose` says in the message what it was meant for."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder; choose another for {purpose}")


@contextmanager
def jsonl_output(out: Path, keys: Collection[str], but_not: Path, optional: Collection[str] = ()) -> Iterator[TextIO]:
    """Yields the file for a command's JSON Lines output, which atomically replaces `out` on success.

    To protect the user's other files, this raises UserError if `out` is a folder, is the input file `but_not`, or
    already holds something other than the command's earlier output. Earlier output is recognised by a first line with
    exactly `keys`, apart from any that are `optional`.
    """
    if out.is_dir() or out.resolve() == but_not.resolve():
        raise UserError(f"--out {out} must name a file other than the input")
    if out.exists() and out.stat().st_size and first_json_line(out).keys() - optional != set(keys):
        raise UserError(f"{out} already exists, and is not this command's output; choose another --out")
    out.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(out) as lines:
        yield lines


def first_json_line(path: Path) -> dict[str, Any]:
    """Returns the JSON object on a file's first line, or an empty dict if that line is not one."""
    with path.open("rb") as file, suppress(ValueError, RecursionError):
        if isinstance(line := json.loads(file.readline(_LONGEST_LINE)), dict):
            return line
    return {}
