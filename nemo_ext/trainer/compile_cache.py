"""Keeps a trainer rank's compiled kernels in the run's folder, so that a requeued job need not compile them again.

The compilers write thousands of small files, so their caches stay on each node's own disk. What goes to the shared file
system is one archive for each pipeline stage, whose ranks all compile the same kernels.
"""

import io
import json
import logging
import os
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nemo_ext.system.atomic import write_atomically

log = logging.getLogger(__name__)

_VARIABLES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TILELANG_CACHE_DIR")  # each names a cache's folder


@contextmanager
def caches_kept_in(archive: Path, writes: bool) -> Iterator[None]:
    """Fills this process's compilation caches from `archive`, if it exists, before the `with` block.

    With `writes`, the archive is written after the block, unless it has all of the caches' files already. A cache is
    keyed by its compiler's version and its kernel's source, so what is left from another version is never used.
    """
    folders = {name: Path(os.environ[name]) for name in _VARIABLES if name in os.environ}
    stored = _restore(archive, folders) if archive.exists() else set()
    yield
    files = {
        f"{name}/{path.relative_to(folder)}": path
        for name, folder in (folders.items() if writes else ())
        for path in folder.rglob("*")
        if path.is_file()
    }
    if files.keys() - stored:
        content = io.BytesIO()
        with tarfile.open(fileobj=content, mode="w:gz", compresslevel=1, dereference=True) as tar:
            for name, path in files.items():
                tar.add(path, name)
        archive.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(archive, content.getvalue())


def _restore(archive: Path, folders: dict[str, Path]) -> set[str]:
    """Copies the archive's files into the cache folders that lack them, and returns the names of all its files."""
    try:
        # Decompressing it whole verifies its checksum before any file is trusted.
        content = zlib.decompress(archive.read_bytes(), wbits=zlib.MAX_WBITS | 16)
    except zlib.error as error:
        log.warning("%s is damaged (%s), so the kernels are compiled again", archive, error)
        return set()
    with tarfile.open(fileobj=io.BytesIO(content)) as tar:
        for member in tar:
            name, _, relative = member.name.partition("/")
            if name not in folders or not (file := tar.extractfile(member)):
                continue
            path = folders[name] / tarfile.data_filter(member.replace(name=relative), str(folders[name])).name
            if not path.exists():  # one that does may be a library that this process has loaded
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, _relocated(file.read(), path), flush=False)
        return set(tar.getnames())


def _relocated(content: bytes, path: Path) -> bytes:
    """Returns a cache file's content for its new `path`. Triton lists each kernel's files by their absolute paths."""
    if not path.name.startswith("__grp__"):
        return content
    group = json.loads(content)
    group["child_paths"] = {name: str(path.with_name(Path(old).name)) for name, old in group["child_paths"].items()}
    return json.dumps(group).encode()
