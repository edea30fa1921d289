"""Reads a NeMo-RL recipe, and keeps track of which of its settings have been dealt with."""

import fnmatch
import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from nemo_ext.config.yaml_text import parse_yaml
from nemo_ext.core.errors import UserError

_RESOLVERS = {"add": operator.add, "mul": operator.mul, "div": operator.truediv, "max": max}


class Settings:
    """Their recipe by dotted key, with its defaults merged and its interpolations resolved."""

    def __init__(self, path: Path) -> None:
        self.path = path
        for name, function in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, lambda a, b, function=function: function(a, b), replace=True)
        try:
            self._tree = cast(dict, OmegaConf.to_container(OmegaConf.create(_with_defaults(path, ())), resolve=True))
        except OmegaConfBaseException as error:
            raise UserError(f"{path}: {error.full_key}: {str(error).splitlines()[0]}") from None
        self._remaining = dict(_leaves(self._tree, ""))

    def peek(self, key: str, default: Any = None) -> Any:
        """A value, without counting it as dealt with. Null gives the default."""
        value: Any = self._tree
        for part in key.split("."):
            value = value.get(part) if isinstance(value, dict) else None
        return default if value is None else value

    def take(self, key: str, default: Any = None) -> Any:
        """A value, which then counts as dealt with, as does all beneath it."""
        self.drop(key, f"{key}.*")
        return self.peek(key, default)

    def drop(self, *patterns: str) -> dict[str, Any]:
        """Counts the remaining keys that match these globs as dealt with, and returns them with their values."""
        matching = [key for key in self._remaining if any(fnmatch.fnmatchcase(key, each) for each in patterns)]
        return {key: self._remaining.pop(key) for key in matching}

    def drop_disabled_sections(self) -> None:
        """What a disabled section holds has no effect in NeMo-RL either."""
        for key, value in list(self._remaining.items()):
            if key.endswith(".enabled") and not value:
                self.drop(key.removesuffix("enabled") + "*")


def _leaves(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _with_defaults(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise UserError(f"{path} inherits from itself through defaults")
    if not path.is_file():
        raise UserError(f"{path} does not exist" + (f"; {children[-1]} names it in defaults" if children else ""))
    content = parse_yaml(path.read_bytes(), str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} is not a NeMo-RL recipe: it holds no sections")
    names = content.pop("defaults", None) or []
    merged: dict[str, Any] = {}
    for name in names if isinstance(names, list) else [names]:
        merged = _merged(merged, _with_defaults(path.parent / str(name), (*children, path.resolve())))
    return _merged(merged, content)


def _merged(base: Any, change: Any) -> Any:
    if not isinstance(change, dict):
        return change
    if change.get("_override_") or not isinstance(base, dict):
        base = {}
    return base | {key: _merged(base.get(key), value) for key, value in change.items() if key != "_override_"}
