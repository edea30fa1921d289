"""Files and folders that appear whole or not at all, whenever the process is killed."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, TypeGuard

from nemo_ext.core.errors import RunError

_PARTIAL, _DELETED = ".partial", ".deleted"


def write_atomically(path: Path, text: str) -> None:
    """Replaces a file's text."""
    with committed_file(path) as file:
        file.write(text)


@contextmanager
def committed_file(path: Path) -> Iterator[TextIO]:
    """Yields a file to write, which takes the place of `path` if nothing goes wrong."""
    partial = path.with_name(path.name + _PARTIAL)
    try:
        with writing_to(path):
            with partial.open("w", encoding="utf-8") as file:
                yield file
            _flush(partial)
    except BaseException:
        partial.unlink(missing_ok=True)
        raise
    partial.replace(path)


def is_a_full_disk(error: BaseException) -> TypeGuard[OSError]:
    """Or a quota that is used up."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_to(path: Path | str) -> Iterator[None]:
    """A write to a full disk fails without saying where."""
    try:
        yield
    except OSError as error:
        if is_a_full_disk(error):
            raise RunError(f"cannot write {path}: {error.strerror}") from None
        raise


@contextmanager
def committed(folder: Path) -> Iterator[Path]:
    """Yields a folder to fill, which takes the place of `folder` if nothing goes wrong."""
    folder = folder.resolve()
    partial = folder.with_name(folder.name + _PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        with writing_to(folder):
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
    """Deletes the folders that a killed process left half written or half removed."""
    for path in (*parent.glob(f"*{_PARTIAL}"), *parent.glob(f"*{_DELETED}")):
        shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
