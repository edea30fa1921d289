"""Copies the user's Python files when a job is submitted, and makes the job import the copies.

Edits made after submission then do not affect the job. A module keeps its original name and `__file__`, so it still
finds the data files beside it. Only its source code comes from the copy.
"""

import hashlib
import importlib.util
import json
import linecache
import os
from collections.abc import Mapping
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.system.atomic import atomic_folder

VARIABLE = "NEMO_EXT_CODE"  # the environment variable that tells a job the copy's folder
FORMAT_VERSION = 1
_INDEX = "index.json"


def write_copy(parent: Path, modules: Mapping[str, Path]) -> Path:
    """Copies the modules' source files into a folder under `parent`, and returns that folder.

    `modules` maps each module's name to its file, or to its folder for a package without `__init__.py`. The new folder
    is named by a hash of its content, so a later submission never changes the code of an earlier job.
    """
    sources = {path: path.read_bytes() for path in modules.values() if path.is_file()}
    index = {"format_version": FORMAT_VERSION, "modules": {name: str(path) for name, path in sorted(modules.items())}}
    digest = hashlib.sha256(repr((index, sorted(sources.items()))).encode())
    folder = parent / digest.hexdigest()[:12]
    if not folder.exists():
        with atomic_folder(folder) as partial:
            (partial / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
            for path, source in sources.items():
                _path_in_copy(partial, path).parent.mkdir(parents=True, exist_ok=True)
                _path_in_copy(partial, path).write_bytes(source)
    return folder


class CodeCopy:
    """An import finder, for `sys.meta_path`, that loads the user's modules as they were when the job was submitted.

    `write_copy` wrote the folder that holds those copies.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        try:
            index = json.loads((folder / _INDEX).read_bytes())
        except (OSError, ValueError) as error:
            raise UserError(f"cannot read the code that was submitted with this job: {error}") from None
        if index["format_version"] != FORMAT_VERSION:
            raise UserError(f"{folder} was written by a newer nemo-ext than the job's")
        self._modules = {name: Path(path) for name, path in index["modules"].items()}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Returns a spec that loads the named module from the copy of the user's code made at job submission.

        Returns None if the copy does not have the module.
        """
        if (original := self._modules.get(name)) is None:
            return None
        if original.suffix != ".py":
            spec = ModuleSpec(name, loader=None, is_package=True)
            spec.submodule_search_locations = [str(original)]
            return spec
        loader = _CopyLoader(name, original, _path_in_copy(self._folder, original))
        return importlib.util.spec_from_file_location(name, original, loader=loader)


class _CopyLoader(SourceFileLoader):
    """A module loader that runs the copy of a user's file made at job submission, but reports the original's path."""

    def __init__(self, name: str, original: Path, copy: Path) -> None:
        super().__init__(name, os.fspath(original))
        self._copy = copy

    def get_code(self, fullname: str) -> CodeType:
        source = self._copy.read_bytes()
        # Make tracebacks show the lines that ran. linecache never compares an entry that has no mtime with the file.
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = (len(source), None, lines, self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


def _path_in_copy(folder: Path, original: Path) -> Path:
    """Returns where the file `original` is stored in `folder`, the copy of the user's code made at job submission."""
    return folder / "files" / original.relative_to(original.anchor)
