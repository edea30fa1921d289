"""Which keys of a record hold its prompt, answer and images."""

import functools
import logging
import math
from typing import Any

from nemo_ext.config.data import Columns
from nemo_ext.errors import UserError

_PROMPT = ("messages", "conversations", "prompt", "problem", "question", "query")
ANSWER = ("reward_model.ground_truth", "answer", "solution", "label", "ground_truth")
IMAGES = ("images", "image", "image_path", "imgname")
LIST_COLUMNS = ("messages", "conversations", "history", "tools", "reward_model", "extra_info", *IMAGES)


def column_key(name: str) -> str:
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def prompt_keys(columns: Columns) -> tuple[str, ...]:
    return (column_key(columns.prompt),) if columns.prompt else _PROMPT


@functools.cache
def warn_once(message: str) -> None:
    """For doubts about a whole column, which would otherwise be repeated for each row."""
    logging.getLogger(__name__).warning(message)


class Fields:
    """A record's values, whatever the case of its keys. Null means absent: Arrow fills in other rows' keys."""

    def __init__(self, record: Any, what: str = "a row") -> None:
        if not isinstance(record, dict):
            raise UserError(f"{what} must be a JSON object, not {type(record).__name__}")
        self._record = record
        self._values: dict[str, Any] = {}
        for name, value in record.items():
            if value is not None and not (isinstance(value, float) and math.isnan(value)):
                key = column_key(str(name))
                if key in self._values:
                    raise UserError(f"the key {key} appears twice, in different spellings")
                self._values[key] = value

    def has(self, key: str) -> bool:
        """Whether the column is there, even without a value."""
        return any(
            column_key(str(name)) in (column_key(key), column_key(key).partition(".")[0]) for name in self._record
        )

    def first(self, *keys: str) -> Any:
        """The value of the first key that is present. A dot reaches into an object."""
        for key in map(column_key, keys):
            outer, _, inner = key.partition(".")
            value = self._values.get(key)
            if value is None and inner and isinstance(self._values.get(outer), dict):
                value = Fields(self._values[outer]).first(inner)
            if value is not None:
                return value
        return None
