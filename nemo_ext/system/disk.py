"""Turns the error of a write to a full disk into one that names the disk, its free space and the space needed."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from nemo_ext.core.errors import DiskFull

_ADVICE = {
    errno.ENOSPC: "Free some space there, or write to another disk",
    errno.EDQUOT: "Your quota there is used up, so delete some files or write to another disk",
    errno.EFBIG: "The size of one file is limited, by `ulimit -f` or by the file system",
}


def full_disk_code(error: BaseException | None) -> int | None:
    """Returns the `errno` if an error comes from a full disk, a quota or the limit on a file's size, and else None.

    The errors that led to `error` count too: after a failed write, torch raises "unexpected pos" as it closes its file.
    A DiskFull that already names its file gives None, since nothing is left to explain.
    """
    while error:
        if isinstance(error, DiskFull):
            return None if error.names_the_disk else error.code
        if isinstance(error, OSError) and error.errno in _ADVICE:
            return error.errno
        error = error.__cause__ or error.__context__
    return None


@contextmanager
def writing_to(path: Path | str, needed: int | None = None) -> Iterator[None]:
    """Turns a full-disk error in the `with` block into a DiskFull that names `path`, its disk and the bytes `needed`.

    The operating system's own error names none of them. A string for `path` describes a file that has no name.
    """
    try:
        yield
    except Exception as error:
        if code := full_disk_code(error):
            raise disk_full(path, code, needed) from None
        raise


def disk_full(path: Path | str, code: int, needed: int | None = None, written: int = 0) -> DiskFull:
    """Returns the error for a write to `path` that failed with the `errno` `code`.

    `needed` is the expected size in bytes. `written` is the size that was reached, which serves in its place if it is
    unknown or was too low.
    """
    sentences = [f"cannot write {path}: {os.strerror(code)}"]
    if needed and needed >= written:
        sentences.append(f"It needs about {_size(needed)}")
    elif written:
        sentences.append(f"It needs more than {_size(written)}")
    if isinstance(path, Path):
        with suppress(OSError):
            folder = path.resolve()
            mount = next(each for each in (folder, *folder.parents) if each.is_mount())
            usage = shutil.disk_usage(next(each for each in (folder, *folder.parents) if each.exists()))
            sentences.append(f"The disk at {mount} has {_size(usage.free)} free, of {_size(usage.total)}")
    return DiskFull(". ".join([*sentences, _ADVICE[code]]), code, names_the_disk=True)


def _size(size: int) -> str:
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= factor:
            return f"{size / factor:.1f} {unit}"
    return f"{size} bytes"
