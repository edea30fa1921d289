"""Files and folders that appear whole or not at all, whenever the process is killed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_PARTIAL, _DELETED = ".partial", ".deleted"


def write_atomically(path: Path, text: str) -> None:
    partial = path.with_name(path.name + _PARTIAL)
    partial.write_text(text, encoding="utf-8")
    _flush(partial)
    partial.replace(path)


@contextmanager
def committed(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `folder` if nothing goes wrong."""
    folder = folder.resolve()
    partial = folder.with_name(folder.name + _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)  # or it would keep a full disk full
        raise
    if folder.exists():
        remove(folder)
    partial.rename(folder)
    _flush(folder.parent)


def remove(folder: Path) -> None:
    """Renamed first, so that a half-deleted folder is never taken for a whole one."""
    doomed = folder.with_name(folder.name + _DELETED)
    shutil.rmtree(doomed, ignore_errors=True)
    shutil.rmtree(folder.rename(doomed))


def remove_leftovers(parent: Path) -> None:
    for path in (*parent.glob(f"*{_PARTIAL}"), *parent.glob(f"*{_DELETED}")):
        shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
