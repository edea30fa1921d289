"""A copy of the user's Python files, made when a job is submitted and imported by the job in their place.

A module keeps its own name and `__file__`, so the data files beside it are still found. Only its code is the copy's.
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
from nemo_ext.system.atomic import committed

VARIABLE = "NEMO_EXT_CODE"  # names the copy's folder
FORMAT_VERSION = 1
_INDEX = "index.json"


def write_copy(parent: Path, modules: Mapping[str, Path]) -> Path:
    """Returns the copy's folder. It is named by its content, so a later submission leaves it alone.

    `modules` has each module's file by its name, or the folder of a package that has no `__init__.py`.
    """
    sources = {path: path.read_bytes() for path in modules.values() if path.is_file()}
    index = {"format_version": FORMAT_VERSION, "modules": {name: str(path) for name, path in sorted(modules.items())}}
    digest = hashlib.sha256(repr((index, sorted(sources.items()))).encode())
    folder = parent / digest.hexdigest()[:12]
    if not folder.exists():
        with committed(folder) as partial:
            (partial / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
            for path, source in sources.items():
                _place(partial, path).parent.mkdir(parents=True, exist_ok=True)
                _place(partial, path).write_bytes(source)
    return folder


class CodeCopy:
    """An import finder for the modules in a copy."""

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
        """None for a module that is not in the copy."""
        if (original := self._modules.get(name)) is None:
            return None
        if original.suffix != ".py":
            spec = ModuleSpec(name, loader=None, is_package=True)
            spec.submodule_search_locations = [str(original)]
            return spec
        loader = _CopyLoader(name, original, _place(self._folder, original))
        return importlib.util.spec_from_file_location(name, original, loader=loader)


class _CopyLoader(SourceFileLoader):
    def __init__(self, name: str, original: Path, copy: Path) -> None:
        super().__init__(name, os.fspath(original))
        self._copy = copy

    def get_code(self, fullname: str) -> CodeType:
        source = self._copy.read_bytes()
        # So that a traceback shows the lines that ran. Without a time, the entry is never compared with the file.
        lines = importlib.util.decode_source(source).splitlines(keepends=True)
        linecache.cache[self.path] = (len(source), None, lines, self.path)
        return compile(source, self.path, "exec", dont_inherit=True)


def _place(folder: Path, original: Path) -> Path:
    return folder / "files" / original.relative_to(original.anchor)
