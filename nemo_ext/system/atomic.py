"""Writes files and folders atomically, so that a killed process never leaves a partial one under the final name."""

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
    """Writes text to a file atomically: a reader sees either the old content or all of the new."""
    with atomic_file(path) as file:
        file.write(text)


@contextmanager
def atomic_file(path: Path) -> Iterator[TextIO]:
    """Yields a temporary text file that atomically replaces `path` when the `with` block succeeds.

    If the block raises, the temporary file is deleted and `path` is unchanged. A full disk raises RunError.
    """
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
    """Returns whether an error means that the disk is full, or that a quota or the file size limit has been reached."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def writing_to(path: Path | str) -> Iterator[None]:
    """Turns a full-disk error in the `with` block into a RunError that names `path`.

    The operating system's own error does not say which file was being written.
    """
    try:
        yield
    except OSError as error:
        if is_a_full_disk(error):
            raise RunError(f"cannot write {path}: {error.strerror}") from None
        raise


@contextmanager
def atomic_folder(folder: Path) -> Iterator[Path]:
    """Yields a temporary folder that is flushed to disk and renamed to `folder` when the `with` block succeeds.

    An existing `folder` is replaced. If the block raises, the temporary folder is deleted and `folder` is unchanged. A
    full disk raises RunError.
    """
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
        shutil.rmtree(partial, ignore_errors=True)  # on a full disk, this gives the space back
        raise
    if folder.exists():
        remove(folder)
    partial.rename(folder)
    _flush(folder.parent)


def remove(folder: Path) -> None:
    """Deletes a folder, renaming it first so that a half-deleted folder is never mistaken for a complete one."""
    renamed = folder.with_name(folder.name + _DELETED)
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(folder.rename(renamed))


def remove_leftovers(parent: Path) -> None:
    """Deletes the temporary folders in `parent` that a killed process left half written or half deleted."""
    for path in (*parent.glob(f"*{_PARTIAL}"), *parent.glob(f"*{_DELETED}")):
        shutil.rmtree(path, ignore_errors=True)


def _flush(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, has been written to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
