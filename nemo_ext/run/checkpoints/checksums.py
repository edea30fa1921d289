"""The size and hash of every file in a checkpoint."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.system.hashing import hash_file, hash_files

FILE = "checksums.json"
FORMAT_VERSION = 1

type Hasher = Callable[[Sequence[Path]], list[str]]


class Damaged(UserError):
    """A checkpoint that must not be loaded."""


def write_checksums(checkpoint: Path, known: dict[Path, str]) -> None:
    """`known` has the hashes that the files' writers have worked out already."""
    files = {
        path.relative_to(checkpoint).as_posix(): {
            "bytes": path.stat().st_size,
            "xxh3": known.get(path) or hash_file(path),
        }
        for path in sorted(checkpoint.rglob("*"))
        if path.is_file()
    }
    (checkpoint / FILE).write_bytes(_as_stored(files))


def verify_checksums(checkpoint: Path, hasher: Hasher = hash_files, only: Callable[[str], bool] = bool) -> None:
    """Compares every file's size, and the hashes of those that `only` picks. Passes a checkpoint without checksums."""
    if not (checkpoint / FILE).exists():
        return
    files = _read(checkpoint / FILE)
    for name, recorded in files.items():
        if not (path := checkpoint / name).is_file():
            raise Damaged(f"{path} is missing")
        if (size := path.stat().st_size) != recorded["bytes"]:
            raise Damaged(f"{path} is damaged: it has {size:,} bytes, and was saved with {recorded['bytes']:,}")
    names = list(filter(only, files))
    for name, found in zip(names, hasher([checkpoint.absolute() / name for name in names]), strict=True):
        if found != files[name]["xxh3"]:
            raise Damaged(f"{checkpoint / name} is damaged: its checksum is not the one that it was saved with")


def _as_stored(files: dict[str, Any]) -> bytes:
    """The list has a checksum too, or damage to it would be blamed on a sound file."""
    content = {"format_version": FORMAT_VERSION, "files": files}
    own = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps(content | {"sha256": own}, indent=1).encode()


def _read(path: Path) -> dict[str, Any]:
    stored = path.read_bytes()
    try:
        files = json.loads(stored)["files"]
    except (ValueError, LookupError, TypeError):
        files = {}
    if stored != _as_stored(files):
        raise Damaged(f"{path} is damaged, or from a later release")
    return files
