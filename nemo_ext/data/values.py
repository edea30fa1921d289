"""Helpers that parse and normalise the values in dataset rows.

Datasets often store a number where text is meant, or a list or an object inside a string.
"""

import ast
import json
import math
import re
from contextlib import suppress
from decimal import Decimal
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.limits import MAX_NESTING, is_shallow

_QUOTED = r"""'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+\""""
# Matches a quoted string or a closing brace, and any space before the next item, where NumPy prints no comma.
_ITEM_AND_GAP = re.compile(rf"""({_QUOTED}|\}})(\s+(?=['"{{]))?""", re.DOTALL)


def parse_json(text: str) -> Any:
    """Parses JSON text. Raises `UserError` if it is invalid, is nested too deeply or repeats a key.

    NaN, which pandas writes for a missing value, is read as None, and so is Infinity.
    """
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=lambda name: None)
    except json.JSONDecodeError as error:
        raise UserError(f"invalid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise UserError("the row is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"invalid JSON ({error})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a dict from a JSON object's key-value pairs. Raises `UserError` if a key appears twice."""
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f"the key {next(key for key in record if keys.count(key) > 1)} appears twice")
    return record


def parse_structure(text: str) -> Any:
    """Parses a list or an object that is written as JSON, or as a Python literal, as pandas writes them.

    NumPy's way of printing arrays, without commas, is accepted for texts and objects. Raises `UserError` if the text
    cannot be parsed.
    """
    try:
        return parse_json(text)
    except UserError:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_ITEM_AND_GAP.sub(lambda item: f"{item[1]}, " if item[2] else item[1], text))
        raise


def parse_if_structured(value: Any) -> Any:
    """Returns the list or object that a string spells in JSON or Python syntax. Other values are returned as is."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(UserError):
            return parse_structure(value)
    return value


def parse_if_json(value: Any) -> Any:
    """Parses `value` as JSON if it is a string that is not blank, and otherwise returns it unchanged.

    Some dataset formats store tool schemas and calls as JSON inside a string. Raises `UserError` if the JSON is invalid
    or the value is nested too deeply.
    """
    value = parse_json(value) if isinstance(value, str) and value.strip() else value
    require_shallow(value)
    return value


def require_shallow(value: Any) -> None:
    """Raises `UserError` if `value` is nested more than `MAX_NESTING` levels deep, which could exhaust the stack."""
    if not is_shallow(value):
        raise UserError(f"the row is nested more than {MAX_NESTING} levels deep")


def as_text(value: Any, what: str) -> str:
    """Returns a string unchanged, or a number in plain decimal notation, such as "68" for 68.0.

    Raises `UserError` for any other type. `what` names the value in that error.
    """
    if isinstance(value, str):
        return value
    if not isinstance(value, int | float | Decimal):
        raise UserError(f"{what} must be text, not {type(value).__name__}")
    if isinstance(value, int) or not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # one fraction or missing value in a column turns its 68 into 68.0
    return f"{Decimal(str(value)):f}"  # 0.00005, where Python would write 5e-05


def without_nulls(value: Any) -> Any:
    """Returns a copy of `value` without the dict entries that are None, at any depth.

    Arrow gives every object in a column the keys of all the others, filled with null. This function undoes that.
    """
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
