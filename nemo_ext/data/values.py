"""Values as datasets store them: numbers for text, and structures inside strings."""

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
# A quoted text, or the end of an object; then the space where numpy leaves out the comma before the next.
_ITEM_AND_GAP = re.compile(rf"""({_QUOTED}|\}})(\s+(?=['"{{]))?""", re.DOTALL)


def parse_json(text: str) -> Any:
    """NaN, which pandas writes for a missing value, is null."""
    try:
        return json.loads(text, object_pairs_hook=_without_repeats, parse_constant=lambda name: None)
    except json.JSONDecodeError as error:
        raise UserError(f"invalid JSON ({error.msg}, column {error.colno})") from None
    except RecursionError:
        raise UserError("the row is nested too deeply") from None
    except ValueError as error:
        raise UserError(f"invalid JSON ({error})") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        keys = [key for key, _ in pairs]
        raise UserError(f"the key {next(key for key in record if keys.count(key) > 1)} appears twice")
    return record


def parse_structure(text: str) -> Any:
    """A list or object, written as JSON, or by pandas as Python."""
    try:
        return parse_json(text)
    except UserError:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(_ITEM_AND_GAP.sub(lambda item: f"{item[1]}, " if item[2] else item[1], text))
        raise


def structure_or_text(value: Any) -> Any:
    """For a column that may hold either: text that spells a list or an object becomes that."""
    if isinstance(value, str) and value.startswith(("[", "{")):
        with suppress(UserError):
            return parse_structure(value)
    return value


def decoded(value: Any) -> Any:
    """Some formats hold JSON inside a string."""
    value = parse_json(value) if isinstance(value, str) and value.strip() else value
    require_shallow(value)
    return value


def require_shallow(value: Any) -> None:
    """Raises for a value that is nested deeply enough to exhaust the stack."""
    if not is_shallow(value):
        raise UserError(f"the row is nested more than {MAX_NESTING} levels deep")


def as_text(value: Any, what: str) -> str:
    """A text as it is, and a number as a person would write it."""
    if isinstance(value, str):
        return value
    if not isinstance(value, int | float | Decimal):
        raise UserError(f"{what} must be text, not {type(value).__name__}")
    if isinstance(value, int) or not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))  # a column with one fraction or one gap turns its 68 into 68.0
    return f"{Decimal(str(value)):f}"  # 0.00005, where Python would write 5e-05


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, filled with null."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list) else value
