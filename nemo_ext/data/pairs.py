"""Parses the preference pairs that DPO trains on, in the row formats of TRL, LLaMA-Factory and ms-swift."""

from dataclasses import replace
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import REPLY, Fields, column_key, prompt_keys
from nemo_ext.data.records import RowFormat, to_sample
from nemo_ext.data.sample import Message, Sample
from nemo_ext.data.turns import TurnReader
from nemo_ext.data.values import as_text

_REJECTED = ("rejected", "rejected_response", "rejected_messages")
_SCORES = frozenset(f"{side}_{what}" for side in ("chosen", "rejected") for what in ("score", "rating", "model"))
_HARMLESS = _SCORES | {"score_chosen", "score_rejected", "prompt_id"}


def to_pair(record: Any, sample_id: str, default_source: str, row_format: RowFormat) -> Sample:
    """Parses a preference row into a `Sample` whose `messages` are the chosen conversation and `rejected` the other.

    The turns that both conversations begin with are excluded from the loss. Raises `UserError` if the row is malformed
    or lacks one of the two answers.
    """
    fields = Fields(record, ignored=row_format.ignored)
    if (key := fields.first_key(*_REJECTED)) is None:
        raise UserError(f"DPO needs a rejected answer, under one of {', '.join(_REJECTED)}")
    if other := fields.first_key("rejected_images", "rejected_videos"):
        raise UserError(f"the row has {other}, but both of a pair must answer the same prompt")
    row_format = replace(row_format, ignored=row_format.ignored | _HARMLESS | {key})
    if not row_format.columns.prompt and _has_its_prompt(fields.peek("chosen")):
        row_format = replace(row_format, ignored=row_format.ignored | _copies_of_chosen(fields))
    chosen = to_sample(record, sample_id, default_source, row_format)
    if chosen.messages[-1].role != "assistant":
        raise UserError(f"DPO needs a chosen answer: a last assistant turn, or one of {', '.join(REPLY)}")

    if key == "rejected_response" and not isinstance(fields.peek(key), list | dict):
        rejected = (*chosen.messages[:-1], Message("assistant", (as_text(fields.peek(key), key),)))
    elif key == "rejected_response":
        turns = fields.peek(key) if isinstance(fields.peek(key), list) else [fields.peek(key)]
        rejected = (*chosen.messages[:-1], *TurnReader(row_format.has_filled_nulls).conversation(turns))
    else:
        names = REPLY[::-1] if key == "rejected" else prompt_keys(row_format.columns)
        if (replaced := fields.first_key(*names)) is None:
            raise UserError(f"the row has {key}, but none of {', '.join(names)} for it to stand against")
        swapped = {name: fields.peek(key) if column_key(str(name)) == replaced else record[name] for name in record}
        rejected = to_sample(swapped, sample_id, default_source, row_format).messages
        if rejected == chosen.messages and fields.peek(key) != fields.peek(replaced):
            raise UserError(
                f"{replaced} and {key} are not read, since the row has another reply: a last assistant turn, or a "
                "column such as response, which data.ignored_columns can leave out"
            )
    return _as_preference_pair(chosen, rejected)


def _has_its_prompt(chosen: Any) -> bool:
    """Whether the value of a `chosen` column is a whole conversation that includes a user turn."""
    return isinstance(chosen, list) and any(isinstance(turn, dict) and turn.get("role") == "user" for turn in chosen)


def _copies_of_chosen(fields: Fields) -> set[str]:
    """Returns the names of the conversation columns that only duplicate the `chosen` column.

    Some datasets include such a copy for SFT. If it were read as the prompt, the rejected conversation would not be
    read.
    """
    return {key for key in ("messages", "conversations") if fields.peek(key) == fields.peek("chosen")}


def _as_preference_pair(chosen: Sample, rejected: tuple[Message, ...]) -> Sample:
    """Combines two conversations into one preference pair, excluding their common first turns from the loss.

    The result's `rejected` is empty if no turn differs. Raises `UserError` unless the first turn that differs is an
    assistant turn in both.
    """

    def said(message: Message) -> tuple[Any, ...]:
        return message.role, message.parts, message.extras

    pairs = enumerate(zip(chosen.messages, rejected, strict=False))
    shared = next((index for index, (one, other) in pairs if said(one) != said(other)), None)
    if shared is None:
        return replace(chosen, rejected=())
    if chosen.messages[shared].role != "assistant" or rejected[shared].role != "assistant":
        raise UserError("the chosen and the rejected conversation must first differ in an assistant turn")
    context = tuple(
        replace(turn, loss_excluded_by="chosen") if turn.role == "assistant" else turn
        for turn in chosen.messages[:shared]
    )
    return replace(chosen, messages=context + chosen.messages[shared:], rejected=context + rejected[shared:])
