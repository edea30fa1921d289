"""The schema seen as dotted keys, for overrides and error messages."""

import difflib
from collections.abc import Iterator
from typing import get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from nemo_ext.config.data import Encoding, Sources
from nemo_ext.config.schema import Recipe
from nemo_ext.config.section import Section


def _walk(section: type[Section], prefix: str) -> Iterator[tuple[str, FieldInfo]]:
    for name, info in section.model_fields.items():
        yield prefix + name, info
        for inner in (info.annotation, *get_args(info.annotation)):
            if isinstance(inner, type) and issubclass(inner, Section):
                yield from _walk(inner, f"{prefix}{name}.")


KEYS = dict(_walk(Recipe, ""))


def is_a_section(key: str) -> bool:
    """Whether the schema has keys below this one."""
    return any(each.startswith(f"{key}.") for each in KEYS)


def takes_text(key: str, text: str) -> bool:
    """Whether an override's value stands as it was typed, and is not read as YAML."""
    if key not in KEYS or text == "null":
        return False
    return KEYS[key].annotation in (str, str | None, Encoding | None) or (
        KEYS[key].annotation == Sources | None and text[:1] != "["
    )


def nearest_key(key: str) -> str:
    """The valid key most like this one, favouring the same name in another section."""

    def likeness(candidate: str) -> float:
        names = (key.rpartition(".")[2], candidate.rpartition(".")[2])
        return difflib.SequenceMatcher(None, key, candidate).ratio() + difflib.SequenceMatcher(None, *names).ratio()

    return max(KEYS, key=likeness)


def explain(error: ValidationError) -> str:
    """A line for each problem, under its dotted key."""
    lines = []
    for problem in error.errors():
        # pydantic also names the member of a union that it tried.
        key = ".".join(part for part in problem["loc"] if isinstance(part, str) and part != "str" and "[" not in part)
        if "str" in problem["loc"] and isinstance(problem["input"], list):
            continue
        value = problem["input"]
        if problem["type"] == "extra_forbidden":
            while isinstance(value, dict) and value:
                name, value = next(iter(value.items()))
                key = f"{key}.{name}"
            lines.append(f"unknown key {key}; did you mean {nearest_key(key)}?")
        elif problem["type"] == "missing":
            lines.append(f"{key} is required")
        elif problem["type"] == "value_error":
            lines.append(f"{key}: {problem['ctx']['error']}".removeprefix(": "))
        else:
            lines.append(f"{key}: {problem['msg']}, not {value!r}")
    return "\n".join(lines)
