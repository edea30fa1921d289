"""Imports the rewards, tools and environments that a recipe names."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_ext.errors import UserError


def load_object(path: str, kind: str, built_in: Mapping[str, Any]) -> Any:
    """A built-in's name, `package.module:name` or `file.py:name`."""
    if path in built_in:
        return built_in[path]
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not module or path.endswith(".py"):
        choices = ", ".join([*built_in, "package.module:name"])
        raise UserError(f"unknown {kind} {path}; use {choices} or file.py:name")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # console scripts, unlike python -m, do not look here
    try:
        return getattr(
            _load_file(Path(module).expanduser()) if module.endswith(".py") else importlib.import_module(module), name
        )
    except Exception as error:
        raise UserError(f"cannot import the {kind} {path}: {error!r}") from None


def _load_file(path: Path) -> ModuleType:
    name = f"nemo_ext_user_{abs(hash(path.resolve()))}"
    if name not in sys.modules:
        sys.path.append(str(path.resolve().parent))  # for the modules beside it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
