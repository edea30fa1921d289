"""Imports the user's rewards, tools, environments, losses and advantages from the paths that a recipe gives."""

import functools
import hashlib
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.system import code_copy

_FILE_MODULE_PREFIX = "nemo_ext_user_"

_loaded: set[str] = set()
# Where the path of each loaded file is recorded, under its module's name. See `tell_spawned_processes_of_files`.
_file_paths: MutableMapping[str, str] = {}


def load_object(path: str, kind: str, built_in: Mapping[str, Any]) -> Any:
    """Returns the object that `path` names: a key of `built_in`, `package.module:name` or `file.py:name`.

    Raises UserError if the object cannot be imported. `kind`, such as "reward", is used in the message. In a submitted
    job, the code comes from the copy that was made at submission.
    """
    if path in built_in:
        return built_in[path]
    place, _, name = path.rpartition(":" if ":" in path else ".")
    if not place or path.endswith(".py"):
        choices = ", ".join([*built_in, "package.module:name"])
        raise UserError(f"unknown {kind} {path}; use {choices} or file.py:name")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # console scripts, unlike python -m, leave it off the import path
    submitted = _submitted_code()
    try:
        module = _load_file(place, submitted) if place.endswith(".py") else importlib.import_module(place)
        _loaded.add(module.__name__)
        return getattr(module, name)
    except Exception as error:
        raise UserError(f"cannot import the {kind} {path}: {error!r}") from None


@dataclass(frozen=True)
class ImportContext:
    """The working directory and import path of the process that creates this object.

    It is sent to worker processes, so that they can import users' code as that process does.
    """

    folder: str = field(default_factory=os.getcwd)
    import_paths: tuple[str, ...] = field(default_factory=lambda: tuple(sys.path))

    def enter(self) -> None:
        """Changes the calling process to the recorded working directory, and adds the recorded paths to `sys.path`."""
        os.chdir(self.folder)
        sys.path += [path for path in self.import_paths if path not in sys.path]


def loaded_modules() -> list[str]:
    """Returns the names of the modules that this process has imported for a recipe's rewards, tools and the like.

    These are the modules that `load_object` was asked for.
    """
    return sorted(_loaded)


def tell_spawned_processes_of_files() -> None:
    """Records the path of each user's file that is loaded from now on in an environment variable.

    A process that `multiprocessing` spawns imports a function's module by its name, and a file that was loaded by its
    path has a made-up name. With these variables, `find_files_of_parent` makes that import work.
    """
    global _file_paths
    _file_paths = os.environ


def find_files_of_parent() -> None:
    """Lets a process that `multiprocessing` has spawned import the users' files that its parent has loaded."""
    sys.meta_path.append(_FilesOfParent())
    _submitted_code()


class _FilesOfParent(importlib.abc.MetaPathFinder):
    """An import finder for the users' files whose paths a parent process has recorded in the environment."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> importlib.machinery.ModuleSpec | None:
        place = os.environ.get(name) if name.startswith(_FILE_MODULE_PREFIX) else None
        return importlib.util.spec_from_file_location(name, place) if place else None


@functools.cache
def _submitted_code() -> code_copy.CodeCopy | None:
    """Installs and returns the import finder for a submitted job's copy of the user's code, or None without a copy.

    Every later import then looks in the copy first.
    """
    if not (folder := os.environ.get(code_copy.VARIABLE)):
        return None
    finder = code_copy.CodeCopy(Path(folder))
    sys.meta_path.insert(0, finder)
    return finder


def _load_file(place: str, submitted: code_copy.CodeCopy | None) -> ModuleType:
    """Imports a user's Python file by its path, once per process.

    `submitted` finds the copy of the user's code that was made when the job was submitted. It is used if it has the
    file.
    """
    path = Path(place).expanduser().absolute()
    # The name must be the same in every process, even if a symlink changes meanwhile, so the path is not resolved.
    name = _FILE_MODULE_PREFIX + hashlib.sha256(os.fsencode(os.path.normpath(path))).hexdigest()[:16]
    if name not in sys.modules:
        _file_paths[name] = str(path)
        sys.path.append(str(path.resolve().parent))  # so that the file can import the modules beside it
        spec = (submitted and submitted.find_spec(name)) or importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
