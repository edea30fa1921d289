"""The format of the dataset rows that `nemo-ext generate` writes: reads such rows, and serialises their turns.

docs/generate.md describes the format.
"""

import json
from typing import Any

from nemo_ext.config.data import QUESTION_SLOT, Data
from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Message, Sample
from nemo_ext.data.turns import TurnReader
from nemo_ext.data.values import as_text, require_shallow

GENERATED_COLUMN, FORMAT_VERSION = (
    "generated",
    1,
)  # the column that holds a generated row's metadata, and the format's version


def is_generated(record: Any) -> bool:
    """Whether a row is a conversation with a sampled answer, written by `nemo-ext generate`.

    Rows written with `--keep prompts` do not count. They have the `generated` column too, but no `sample` number in it.
    """
    mark = record.get(GENERATED_COLUMN) if isinstance(record, dict) else None
    return isinstance(mark, dict) and mark.get("format_version") is not None and mark.get("sample") is not None


def generated_sample(record: dict[str, Any], sample_id: str, default_source: str, has_filled_nulls: bool) -> Sample:
    """Converts a row written by `nemo-ext generate` into a `Sample`.

    The text is taken literally, so an `<image>` tag that the policy wrote is not treated as an image placeholder.
    Raises `UserError` if the row is malformed or has another format version.
    """
    mark, turns = record[GENERATED_COLUMN], TurnReader(has_filled_nulls)
    if mark["format_version"] != FORMAT_VERSION:
        raise UserError(f"it was generated in format {mark['format_version']}, and this release reads {FORMAT_VERSION}")
    require_shallow(record)
    if not isinstance(record.get("messages"), list) or not record["messages"]:
        raise UserError("a generated row must have its conversation under messages")
    answer = None if record.get("answer") is None else as_text(record["answer"], "the answer")
    sample = Sample(
        sample_id,
        str(record.get("data_source") or default_source),
        tuple(turns.conversation(record["messages"])),
        answer,
        record,
        turns.tools(record.get("tools")),
        tuple(mark.get("accepted") or ()),
        is_generated=True,
    )
    return sample.warned(*turns.warnings)


def unused_prompts(sample: Sample, settings: Data) -> list[str]:
    """Returns a warning for the recipe's system prompt, and for its prompt template, if a dataset row lacks it.

    A row written by `nemo-ext generate` keeps the prompt that it was answered with, so these settings are not applied.
    """
    text = "".join(message.text for message in sample.messages)
    wording = {
        "data.system_prompt": [settings.system_prompt or ""],
        "data.prompt_template": QUESTION_SLOT.split(settings.prompt_template or ""),
    }
    return [
        f"{key} is not applied: a generated row keeps the prompt that it was answered with"
        for key, pieces in wording.items()
        if not all(piece in text for piece in pieces)
    ]


def as_turn(message: Message, content: str | list[dict[str, Any]]) -> dict[str, Any]:
    """Serialises a message, with the given `content`, as one turn of a dataset row that `nemo-ext generate` writes.

    `TurnReader` can read the turn back. Tool call arguments are written as JSON text, so that an Arrow table need not
    give all calls the same schema.
    """
    turn = {"role": message.role, "content": content} | message.extras
    turn.pop("name", None)  # no chat template renders it
    if calls := message.extras.get("tool_calls"):
        functions = (call["function"] for call in calls)
        turn["tool_calls"] = [
            {"type": "function", "function": each | {"arguments": json.dumps(each["arguments"], ensure_ascii=False)}}
            for each in functions
        ]
    if message.loss_excluded_by:
        return turn | {"loss": False}
    return turn if message.weight == 1 else turn | {"weight": message.weight}
