"""Writes and verifies a checkpoint's `checksums.json`, which records the size and hash of each of its files."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.system.hashing import hash_file, hash_files

FILE = "checksums.json"
FORMAT_VERSION = 1

type Hasher = Callable[[Sequence[Path]], list[str]]  # returns the hash of each file, in order


class DamagedCheckpoint(UserError):
    """The error for a checkpoint that must not be loaded, because a file is missing, corrupt or unsafe to unpickle."""


def write_checksums(checkpoint: Path, known: dict[Path, str]) -> None:
    """Writes `checksums.json` with the size and hash of every file in a checkpoint folder.

    `known` holds the hashes that were computed while the files were written. Those files are not read again.
    """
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
    """Raises DamagedCheckpoint if a checkpoint's file is missing, or differs in size or hash from `checksums.json`.

    Every size is compared, but only the files whose relative names `only` accepts are hashed. A checkpoint without
    `checksums.json` passes.
    """
    if not (checkpoint / FILE).exists():
        return
    files = _read(checkpoint / FILE)
    for name, recorded in files.items():
        if not (path := checkpoint / name).is_file():
            raise DamagedCheckpoint(f"{path} is missing")
        if (size := path.stat().st_size) != recorded["bytes"]:
            raise DamagedCheckpoint(
                f"{path} is damaged: it has {size:,} bytes, and was saved with {recorded['bytes']:,}"
            )
    names = list(filter(only, files))
    for name, found in zip(names, hasher([checkpoint.absolute() / name for name in names]), strict=True):
        if found != files[name]["xxh3"]:
            raise DamagedCheckpoint(
                f"{checkpoint / name} is damaged: its checksum is not the one that it was saved with"
            )


def _as_stored(files: dict[str, Any]) -> bytes:
    """Returns the bytes of `checksums.json` for a checkpoint whose files have these sizes and hashes.

    The file includes a hash of its own content. Otherwise damage to it would be blamed on an intact file.
    """
    content = {"format_version": FORMAT_VERSION, "files": files}
    own = hashlib.sha256(json.dumps(content).encode()).hexdigest()
    return json.dumps(content | {"sha256": own}, indent=1).encode()


def _read(path: Path) -> dict[str, Any]:
    """Returns the size and hash of each file of a checkpoint, from its `checksums.json`.

    Raises DamagedCheckpoint if that file does not match its own hash.
    """
    stored = path.read_bytes()
    try:
        files = json.loads(stored)["files"]
    except (ValueError, LookupError, TypeError):
        files = {}
    if stored != _as_stored(files):
        raise DamagedCheckpoint(f"{path} is damaged, or from a later release")
    return files
