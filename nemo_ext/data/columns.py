"""Which keys of a record hold what, and which of them have been read."""

import difflib
import functools
import math
from collections.abc import Collection
from typing import Any

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError

PROMPT = ("messages", "conversations", "prompt", "problem", "question", "query", "instruction", "input")
ANSWER = ("reward_model.ground_truth", "answer", "solution", "label", "ground_truth", "answers", "answerkey")
IMAGES = ("images", "image", "image_path", "imgname")
VIDEOS = ("videos", "video", "video_path")
REPLY = ("response", "completion", "output", "chosen")
LIST_COLUMNS = (
    "messages",
    "conversations",
    "history",
    "tools",
    "reward_model",
    "extra_info",
    "rejected_messages",
    *IMAGES,
    *VIDEOS,
)

# Keys that only describe a row, or that are meant for its reward.
HARMLESS = frozenset(
    "id idx index uid uuid pid qid question_id image_id sample_id unnamed:_0 __index_level_0__ "
    "source dataset split category subject subfield topic task task_name difficulty level grade ability language "
    "question_type answer_type human_or_machine width height license "
    "meta metadata generated extra_info extra_env_info reward_model".split()
)


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """A key whatever its case and spacing."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def prompt_keys(columns: Columns) -> tuple[str, ...]:
    """Where the prompt is looked for."""
    return (column_key(columns.prompt),) if columns.prompt else PROMPT


def has_content(value: Any) -> bool:
    """False for null, blank text, and containers that hold nothing else. Zero and false are content."""
    if isinstance(value, str | bytes):
        return bool(value) and not value.isspace()
    if isinstance(value, list):
        return any(map(has_content, value))
    if isinstance(value, dict):
        return any(map(has_content, value.values()))
    return value is not None


class Fields:
    """A record's values, whatever the case of its keys. Null means absent: Arrow fills in other rows' keys."""

    def __init__(self, record: Any, what: str = "a row", ignored: Collection[str] = ()) -> None:
        if not isinstance(record, dict):
            raise UserError(f"{what} must be a JSON object, not {type(record).__name__}")
        self._record = record
        self._values: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        self._read: set[str] = set()
        for name, value in record.items():
            key = column_key(str(name))
            if value is None or (isinstance(value, float) and math.isnan(value)) or key in ignored:
                continue
            if key in self._values:
                raise UserError(f"the key {key} appears twice, in different spellings")
            self._values[key], self._spellings[key] = value, str(name)

    def peek(self, key: str) -> Any:
        """A value, which does not count as read. A dot reaches into an object."""
        key = column_key(key)
        outer, _, inner = key.partition(".")
        if key not in self._values and inner and isinstance(self._values.get(outer), dict):
            return Fields(self._values[outer]).peek(inner)
        return self._values.get(key)

    def take(self, key: str) -> Any:
        """A value, which now counts as read."""
        key = column_key(key)
        self._read.update((key, key.partition(".")[0]))
        return self.peek(key)

    def first_key(self, *keys: str) -> str | None:
        """The first key that has content."""
        return next((key for key in keys if has_content(self.peek(key))), None)

    def first(self, *keys: str) -> Any:
        """Takes the first value that has content; None if there is none."""
        key = self.first_key(*keys)
        return None if key is None else self.take(key)

    def first_even_if_blank(self, *keys: str) -> Any:
        """Like `first`, but a blank value is better than none."""
        present = [key for key in keys if self.peek(key) is not None]
        return self.take(self.first_key(*present) or present[0]) if present else None

    def spelling(self, key: str) -> str:
        """A key as the record has it."""
        return self._spellings.get(column_key(key), key)

    def unread(self, harmless: Collection[str] = ()) -> dict[str, Any]:
        """The values with content that nothing has taken, under their own spellings."""
        return {
            self._spellings[key]: value
            for key, value in self._values.items()
            if key not in self._read and key not in harmless and has_content(value)
        }

    def require(self, key: str, setting: str) -> None:
        """Raises unless the column that a setting names is there. It may be empty."""
        paths = list(_paths(self._record, depth=key.count(".")))
        if column_key(key) not in paths:
            close = difflib.get_close_matches(column_key(key), paths, n=1)
            hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(paths):.200}"
            raise UserError(f"{setting} names {key}, which the row does not have; {hint}")


def _paths(record: dict, depth: int) -> list[str]:
    paths = []
    for name, value in record.items():
        key = column_key(str(name))
        paths.append(key)
        if depth and isinstance(value, dict):
            paths += [f"{key}.{inner}" for inner in _paths(value, depth - 1)]
    return paths
