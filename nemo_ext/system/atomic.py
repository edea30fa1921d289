"""Writes files and folders atomically, so that a killed process never leaves a partial one under the final name.

On a full disk, each function gives back the space that it took, leaves what was there before, and raises DiskFull.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TextIO

from nemo_ext.system.disk import disk_full, full_disk_code, writing_to

_PARTIAL, _REPLACED, _DELETED = ".partial", ".replaced", ".deleted"


def write_atomically(path: Path, content: str | bytes, flush: bool = True) -> None:
    """Writes a file atomically: a reader sees either the old content or all of the new.

    Without `flush` this does not wait for the disk, which suits a great many small files.
    """
    data = content.encode() if isinstance(content, str) else content
    with _temporary(path, len(data)) as partial:
        partial.write_bytes(data)
        if flush:
            _flush(partial)
        partial.replace(path)


def append_whole(path: Path, text: str) -> None:
    """Appends text to a file. If that fails, the part that was written is cut off again, so no line is left broken."""
    data = text.encode()
    with writing_to(path, len(data)):
        size = path.stat().st_size if path.exists() else 0
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            with suppress(OSError):
                os.truncate(path, size)
            raise


@contextmanager
def atomic_file(path: Path) -> Iterator[TextIO]:
    """Yields a temporary text file that atomically replaces `path` when the `with` block succeeds.

    If the block raises, the temporary file is deleted and `path` is unchanged.
    """
    with _temporary(path) as partial:
        with partial.open("w", encoding="utf-8") as file:
            yield file
        _flush(partial)
        partial.replace(path)


@contextmanager
def atomic_folder(folder: Path, needed: int | None = None) -> Iterator[Path]:
    """Yields a temporary folder that is flushed to disk and renamed to `folder` when the `with` block succeeds.

    An existing `folder` is deleted only once the new one has its place. If the block raises, the temporary folder is
    deleted and `folder` is unchanged. `needed` is the expected size in bytes, for the message about a full disk.
    """
    folder = folder.resolve()
    _end_replacing(folder)
    with _temporary(folder, needed) as partial:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        yield partial
        for path in (*partial.rglob("*"), partial):
            _flush(path)
        # Cluster file systems cannot exchange two folders in one step.
        try:
            if folder.exists():
                folder.rename(_beside(folder, _REPLACED))
            partial.rename(folder)
            _flush(folder.parent)
        finally:
            _end_replacing(folder)


def remove(folder: Path) -> None:
    """Deletes a folder, renaming it first so that a half-deleted folder is never mistaken for a complete one."""
    renamed = _beside(folder, _DELETED)
    shutil.rmtree(renamed, ignore_errors=True)
    shutil.rmtree(folder.rename(renamed))


def remove_leftovers(parent: Path) -> None:
    """Deletes the temporary folders in `parent` that a killed process left half written or half deleted.

    A folder that was set aside for a new one that never arrived gets its name back.
    """
    for path in list(parent.glob(f"*{_REPLACED}")):
        _end_replacing(path.with_suffix(""))
    for path in (*parent.glob(f"*{_PARTIAL}"), *parent.glob(f"*{_DELETED}")):
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def _temporary(path: Path, needed: int | None = None) -> Iterator[Path]:
    """Yields the temporary name for a new file or folder, and deletes what has that name if the `with` block raises."""
    partial = _beside(path, _PARTIAL)
    try:
        yield partial
    except BaseException as error:
        code, written = full_disk_code(error) if isinstance(error, Exception) else None, 0
        with suppress(OSError):  # the first error says more
            written = sum(each.stat().st_size for each in (partial, *partial.rglob("*")) if code and each.is_file())
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        elif partial.exists():
            partial.unlink()
        if code:
            raise disk_full(path, code, needed, written) from None
        raise


def _end_replacing(folder: Path) -> None:
    """Deletes a folder's old version, if one was set aside. If the new one is not in its place, puts the old back."""
    if (old := _beside(folder, _REPLACED)).exists():
        if folder.exists():
            remove(old)
        else:
            old.rename(folder)


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(path.name + suffix)


def _flush(path: Path) -> None:
    """Waits until a file, or a folder's list of entries, has been written to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
