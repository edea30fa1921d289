"""Parses the preference pairs that DPO trains on, in the row formats of TRL, LLaMA-Factory and ms-swift."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import REPLY, Fields, column_key, prompt_keys
from nemo_ext.data.media_columns import as_entries, read_videos
from nemo_ext.data.media_placement import count_places, replace_media, with_tagged_images
from nemo_ext.data.records import RowFormat, to_sample
from nemo_ext.data.sample import ImageRef, Message, Sample, VideoRef
from nemo_ext.data.turn_order import with_results_in_order, with_whole_replies
from nemo_ext.data.turns import TurnReader, are_turns
from nemo_ext.data.values import as_text, parse_if_structured

type _Kind = type[ImageRef | VideoRef]

_REJECTED_MEDIA: dict[_Kind, str] = {ImageRef: "rejected_images", VideoRef: "rejected_videos"}
_REJECTED = ("rejected", "rejected_response", "rejected_messages")
_SCORES = frozenset(f"{side}_{what}" for side in ("chosen", "rejected") for what in ("score", "rating", "model"))
_HARMLESS = _SCORES | {"score_chosen", "score_rejected", "prompt_id"}


def to_pair(record: Any, sample_id: str, default_source: str, row_format: RowFormat) -> Sample:
    """Parses a preference row into a `Sample` whose `messages` are the chosen conversation and `rejected` the other.

    The turns that both conversations begin with are excluded from the loss. Raises `UserError` if the row is malformed
    or lacks one of the two answers.
    """
    fields = Fields(record, ignored=row_format.ignored)
    key, reader = fields.first_key(*_REJECTED), TurnReader(row_format.has_filled_nulls)
    own_media = {kind: name for kind, name in _REJECTED_MEDIA.items() if fields.first_key(name)}
    if key is None and not own_media:
        raise UserError(f"DPO needs a rejected answer, under one of {', '.join(_REJECTED)}")
    row_format = replace(row_format, ignored=row_format.ignored | _HARMLESS | {*own_media.values(), key or ""})
    if not row_format.columns.prompt and _has_its_prompt(fields.peek("chosen")):
        row_format = replace(row_format, ignored=row_format.ignored | _copies_of_chosen(fields))
    chosen = to_sample(record, sample_id, default_source, row_format)
    if chosen.messages[-1].role != "assistant":
        raise UserError(f"DPO needs a chosen answer: a last assistant turn, or one of {', '.join(REPLY)}")

    if key in (None, "rejected_response"):
        messages = list(chosen.messages)
        if key:
            messages[_after_the_last_user_turn(messages) :] = _reply(fields.peek(key), reader)
        messages = _with_media(messages, chosen, {kind: fields.peek(name) for kind, name in own_media.items()}, reader)
        rejected = tuple(with_results_in_order(messages, reader.warnings))
    else:
        names = REPLY[::-1] if key == "rejected" else prompt_keys(row_format.columns)
        if (replaced := fields.first_key(*names)) is None:
            raise UserError(f"the row has {key}, but none of {', '.join(names)} for it to stand against")
        swapped = {name: fields.peek(key) if column_key(str(name)) == replaced else record[name] for name in record}
        rejected = to_sample(swapped, sample_id, default_source, _reading(own_media.values(), row_format)).messages
        if rejected == chosen.messages and fields.peek(key) != fields.peek(replaced):
            raise UserError(
                f"{replaced} and {key} are not read, since the row has another reply: a last assistant turn, or a "
                "column such as response, which data.ignored_columns can leave out"
            )
    return _as_preference_pair(chosen.warned(*reader.warnings), rejected, may_differ_in_media=bool(own_media))


def _after_the_last_user_turn(messages: Sequence[Message]) -> int:
    return 1 + max(index for index, message in enumerate(messages) if message.role == "user")


def _reply(value: Any, reader: TurnReader) -> list[Message]:
    """Parses a `rejected_response`, which is text, a turn or a list of turns. A CSV cell holds the last two as text."""
    if isinstance(value, list | dict) or are_turns(parse_if_structured(value)):
        turns = as_entries(parse_if_structured(value))
        return with_tagged_images(with_whole_replies(reader.conversation(turns)))
    return [Message("assistant", (as_text(value, "rejected_response"),))]


def _with_media(messages: list[Message], chosen: Sample, own: dict[_Kind, Any], reader: TurnReader) -> list[Message]:
    """Gives a rejected conversation its images and videos: those in its `own` columns, or else the chosen one's.

    The prompt has the chosen conversation's already, and tags in the rejected tool results stand for the rest.
    """
    reply = _after_the_last_user_turn(messages)
    for kind in _REJECTED_MEDIA:
        if kind in own:
            entries = as_entries(own[kind])
            places = sum(isinstance(each, VideoRef) for message in messages for each in message.media)
            refs = list(map(reader.image, entries)) if kind is ImageRef else read_videos(entries, reader, places)
            messages = replace_media(messages, kind, refs)
        elif any(isinstance(each, kind) for each in chosen.media) and (places := count_places(messages[reply:], kind)):
            spare = [each for turn in chosen.messages[reply:] for each in turn.media if isinstance(each, kind)]
            if len(spare) < places:
                raise UserError(f"rejected_response has more places than files; list them in {_REJECTED_MEDIA[kind]}")
            messages[reply:] = replace_media(messages[reply:], kind, spare[:places])
    return messages


def _reading(own_media: Collection[str], row_format: RowFormat) -> RowFormat:
    """Returns the format that reads a row's media from columns such as `rejected_images`, not the usual ones."""
    columns = row_format.columns.model_copy(update={name.removeprefix("rejected_"): name for name in own_media})
    return replace(row_format, columns=columns, ignored=row_format.ignored.difference(own_media))


def _has_its_prompt(chosen: Any) -> bool:
    """Whether the value of a `chosen` column is a whole conversation that includes a user turn."""
    return isinstance(chosen, list) and any(isinstance(turn, dict) and turn.get("role") == "user" for turn in chosen)


def _copies_of_chosen(fields: Fields) -> set[str]:
    """Returns the names of the conversation columns that only duplicate the `chosen` column.

    Some datasets include such a copy for SFT. If it were read as the prompt, the rejected conversation would not be
    read.
    """
    return {key for key in ("messages", "conversations") if fields.peek(key) == fields.peek("chosen")}


def _as_preference_pair(chosen: Sample, rejected: tuple[Message, ...], may_differ_in_media: bool) -> Sample:
    """Combines two conversations into one preference pair, excluding their common first turns from the loss.

    The result's `rejected` is empty if no turn differs. Raises `UserError` unless the first turn that differs is an
    assistant turn in both. With `may_differ_in_media`, other images or videos do not count as that first difference,
    and if they are the only one, the answers to the last user turn are compared.
    """

    def said(message: Message, with_media: bool) -> tuple[Any, ...]:
        parts = [part if with_media or isinstance(part, str) else type(part) for part in message.parts if part]
        return message.role, parts, message.extras

    def first_difference(with_media: bool) -> int | None:
        pairs = enumerate(zip(chosen.messages, rejected, strict=False))
        return next((index for index, (one, other) in pairs if said(one, with_media) != said(other, with_media)), None)

    if first_difference(with_media=True) is None:
        return replace(chosen, rejected=())
    if (shared := first_difference(with_media=not may_differ_in_media)) is None:
        shared = _after_the_last_user_turn(chosen.messages[: len(rejected)])
    if shared == len(rejected):
        raise UserError("the rejected conversation has no answer")
    if chosen.messages[shared].role != "assistant" or rejected[shared].role != "assistant":
        raise UserError("the chosen and the rejected conversation must first differ in an assistant turn")

    def after_context(messages: tuple[Message, ...]) -> tuple[Message, ...]:
        return tuple(
            replace(turn, loss_excluded_by="chosen") if index < shared and turn.role == "assistant" else turn
            for index, turn in enumerate(messages)
        )

    return replace(chosen, messages=after_context(chosen.messages), rejected=after_context(rejected))
