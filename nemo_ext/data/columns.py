"""The column names recognised in dataset rows, and `Fields`, which looks them up and tracks which were read."""

import difflib
import functools
import math
from collections.abc import Collection
from typing import Any

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError

# The usual column names for each part of a row, in order of preference.
PROMPT = ("messages", "conversations", "prompt", "problem", "question", "query", "instruction", "input")
ANSWER = ("reward_model.ground_truth", "answer", "solution", "label", "ground_truth", "answers", "answerkey")
IMAGES = ("images", "image", "image_path", "imgname")
VIDEOS = ("videos", "video", "video_path")
REPLY = ("response", "completion", "output", "chosen")
# Columns whose CSV cells are parsed as lists or objects.
LIST_COLUMNS = (
    "messages",
    "conversations",
    "history",
    "tools",
    "reward_model",
    "extra_info",
    "rejected_messages",
    "rejected_images",
    "rejected_videos",
    *IMAGES,
    *VIDEOS,
)

# Columns that hold metadata or inputs for a reward function. Leaving them unread causes no warning.
METADATA_COLUMNS = frozenset(
    "id idx index uid uuid pid qid question_id image_id sample_id unnamed:_0 __index_level_0__ "
    "source dataset split category subject subfield topic task task_name difficulty level grade ability language "
    "question_type answer_type human_or_machine width height license "
    "meta metadata generated extra_info extra_env_info reward_model".split()
)


@functools.lru_cache(4096)
def column_key(name: str) -> str:
    """Normalises a column name for comparison: lower case, with underscores for spaces and hyphens."""
    return name.strip().lower().replace(" ", "_").replace("-", "_")


def prompt_keys(columns: Columns) -> tuple[str, ...]:
    """Returns the column names to search for a row's prompt: the one that the recipe names, or else the usual ones."""
    return (column_key(columns.prompt),) if columns.prompt else PROMPT


def has_content(value: Any) -> bool:
    """Whether a value is not empty. None, blank text, and lists or dicts that hold only those are empty.

    Zero and False count as content.
    """
    if isinstance(value, str | bytes):
        return bool(value) and not value.isspace()
    if isinstance(value, list):
        return any(map(has_content, value))
    if isinstance(value, dict):
        return any(map(has_content, value.values()))
    return value is not None


class Fields:
    """A case-insensitive view of a dataset row, or of an object within it, that tracks which keys have been read.

    The tracking lets callers warn about data that was not used. A key whose value is None or NaN counts as absent,
    because Arrow fills in the keys of other rows with null. So does a key in `ignored`. `what` names the record in
    error messages.
    """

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
        """Returns a dataset row's value for `key`, or None, without counting the column as used.

        The key `a.b` looks inside an object.
        """
        key = column_key(key)
        outer, _, inner = key.partition(".")
        if key not in self._values and inner and isinstance(self._values.get(outer), dict):
            return Fields(self._values[outer]).peek(inner)
        return self._values.get(key)

    def take(self, key: str) -> Any:
        """Returns a dataset row's value for `key`, or None.

        The key is marked as read, so that no warning calls it unused.
        """
        key = column_key(key)
        self._read.update((key, key.partition(".")[0]))
        return self.peek(key)

    def first_key(self, *keys: str) -> str | None:
        """Returns the first of `keys` whose value in a dataset row is not empty, or None. Marks none as used."""
        return next((key for key in keys if has_content(self.peek(key))), None)

    def first(self, *keys: str) -> Any:
        """Returns a dataset row's value for the first of `keys` that is not empty, or None if all are.

        The key is marked as read, so that no warning calls it unused.
        """
        key = self.first_key(*keys)
        return None if key is None else self.take(key)

    def first_even_if_blank(self, *keys: str) -> Any:
        """Returns a dataset row's value for the first of `keys` that is not empty, or else the first that is present.

        The key is marked as read, so that no warning calls it unused. Returns None if none of the keys is present.
        """
        present = [key for key in keys if self.peek(key) is not None]
        return self.take(self.first_key(*present) or present[0]) if present else None

    def spelling(self, key: str) -> str:
        """Returns `key` as the dataset row spells it, with its original case and spacing."""
        return self._spellings.get(column_key(key), key)

    def unread(self, harmless: Collection[str] = ()) -> dict[str, Any]:
        """Returns a dataset row's entries that are not empty and that no parser has read, for a warning about them.

        Keys in `harmless` are left out. The keys are spelt as in the row.
        """
        return {
            self._spellings[key]: value
            for key, value in self._values.items()
            if key not in self._read and key not in harmless and has_content(value)
        }

    def require(self, key: str, setting: str) -> None:
        """Raises `UserError` unless the dataset row has the column `key`, which may be empty.

        `setting` is the recipe key that named the column, for the error message.
        """
        paths = list(_paths(self._record, depth=key.count(".")))
        if column_key(key) not in paths:
            close = difflib.get_close_matches(column_key(key), paths, n=1)
            hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(paths):.200}"
            raise UserError(f"{setting} names {key}, which the row does not have; {hint}")


def _paths(record: dict, depth: int) -> list[str]:
    """Lists a dataset row's normalised keys, with those of nested objects as dotted paths, down to `depth` levels."""
    paths = []
    for name, value in record.items():
        key = column_key(str(name))
        paths.append(key)
        if depth and isinstance(value, dict):
            paths += [f"{key}.{inner}" for inner in _paths(value, depth - 1)]
    return paths
