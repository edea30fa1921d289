"""Recognises a record's shape and turns it into a Sample. docs/data.md lists the shapes.

Every key is read, is known to be harmless, or is named in the sample's warnings.
"""

import json
import re
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError
from nemo_ext.data.choices import as_letter, read_choices, with_letters_for_labels
from nemo_ext.data.columns import (
    ANSWER,
    HARMLESS,
    IMAGES,
    PROMPT,
    REPLY,
    VIDEOS,
    Fields,
    column_key,
    has_content,
    prompt_keys,
)
from nemo_ext.data.generated import generated_sample, is_generated
from nemo_ext.data.grounding import PLACEHOLDER
from nemo_ext.data.placing import IMAGE_SUFFIX, IMAGE_TAG, VIDEO_TAG, place_media, with_tagged_images
from nemo_ext.data.sample import ImageRef, Message, Sample, VideoRef, first_user_turn
from nemo_ext.data.turns import TurnReader
from nemo_ext.data.values import as_text, decoded, require_shallow, structure_or_text, without_nulls

_ENCODED_TURNS = re.compile(r"""\s*(\[\s*)?\{\s*["'](role|from|content|value)["']\s*:""")
_IMAGE_NAME = re.compile(rf"^data:image/|^\S{{1,4096}}{IMAGE_SUFFIX}$", re.IGNORECASE)
_LOST_BACKSLASH = re.compile(r"[\x08\f][a-z]{2}")  # \boxed and \frac, read as JSON's escapes
_TRAINED_ALONE = ("completion", "chosen")  # the assistant turns before these are part of the prompt
_VIDEO_NAME = re.compile(r"^data:video/|^\S{1,4096}\.(?:mp4|m4v|mov|mkv|webm|avi)$", re.IGNORECASE)
_FRAME_NAME = re.compile(rf"^data:image/|{IMAGE_SUFFIX}$(?<!gif)", re.IGNORECASE)


@dataclass(frozen=True)
class RowFormat:
    """What a recipe and a container say about their rows."""

    columns: Columns = field(default_factory=Columns)
    ignored: frozenset[str] = frozenset()
    choice_answer: str = "auto"
    has_filled_nulls: bool = False
    needs_prompt: bool = True  # not where given answers are scored


_PLAIN = RowFormat()


def to_sample(record: Any, sample_id: str, default_source: str, row_format: RowFormat = _PLAIN) -> Sample:
    """Raises UserError for a record that is malformed."""
    if is_generated(record):
        return generated_sample(record, sample_id, default_source, row_format.has_filled_nulls)
    return _Row(record, row_format).sample(sample_id, default_source)


class _Row:
    def __init__(self, record: Any, row_format: RowFormat) -> None:
        self._record, self._format, self._columns = record, row_format, row_format.columns
        self._fields = Fields(record, ignored=row_format.ignored)
        require_shallow(record)
        self._turns = TurnReader(row_format.has_filled_nulls)
        self._warnings = self._turns.warnings

    def sample(self, sample_id: str, default_source: str) -> Sample:
        fields, columns = self._fields, self._columns
        if key := fields.first_key("audio", "audios"):
            raise UserError(f"the row has {key}, and audio is not supported")
        for setting in ("answer", "images", "videos"):
            if named := getattr(columns, setting):
                fields.require(named, f"data.columns.{setting}")

        messages = self._with_system(self._with_reply(self._prompt()))
        messages, verdict_keys = self._with_verdict(with_tagged_images(messages))
        images, videos = self._image_column(messages), self._video_column(messages)
        if self._format.needs_prompt and not (images or videos or any(m.media or m.text.strip() for m in messages)):
            raise UserError("the prompt is empty")
        answer_keys = [columns.answer] if columns.answer else [key for key in ANSWER if key not in verdict_keys]
        stored_answer = fields.first(*answer_keys)
        choices = read_choices(fields, stored_answer)
        given = stored_answer
        if choices:
            given = with_letters_for_labels(stored_answer, fields, choices)
        elif fields.first_key(*answer_keys) == "answers":
            given = _listed_answers(stored_answer)
        answer, accepted = self._answer(given, choices)
        sample = Sample(
            sample_id,
            str(fields.first("data_source") or default_source),
            tuple(place_media(messages, images, videos)),
            answer,
            self._record,
            self._turns.tools(fields.first("tools")),
            accepted,
            answer_is_named=bool(columns.answer),
            choices=choices,
            objects=self._objects(messages, answer),
        )
        self._name_unread(sample, stored_answer)
        if any(_LOST_BACKSLASH.search(text) for text in (*(each.text for each in messages), answer or "")):
            self._warnings.append(r"a backspace or form feed stands in the text; in JSON, \boxed is written \\boxed")
        if any("</img>" in message.text for message in messages):
            self._warnings.append("an <img> tag stays text: it is outside a user turn, or has no usual image suffix")
        return sample.warned(*self._warnings)

    # The conversation

    def _prompt(self) -> list[Message]:
        keys = prompt_keys(self._columns)
        key = self._fields.first_key(*keys)
        if key is None and not self._columns.prompt and _are_turns(self._fields.peek("chosen")):
            key = "chosen"  # a preference pair whose two conversations each hold the prompt
        prompt = self._fields.take(key) if key else self._fields.first_even_if_blank(*keys)
        if prompt is None and not self._format.needs_prompt:
            prompt = ""
        if prompt is None:
            raise UserError(
                f"the prompt is missing or empty. It is looked for in {', '.join(keys)} "
                f"(see data.columns.prompt), and the row has {', '.join(map(str, self._record)):.200}"
            )
        if isinstance(prompt, str) and prompt.lstrip().startswith("[") and _ENCODED_TURNS.match(prompt):
            prompt = decoded(structure_or_text(prompt))
        messages = self._turns.conversation(prompt) if isinstance(prompt, list) else self._question(prompt, key)
        first_user_turn(messages)
        return messages

    def _question(self, prompt: Any, key: str | None) -> list[Message]:
        """One user turn, with Alpaca's input below it and ms-swift's older history before it."""
        question = as_text(prompt, "a turn")
        if key == "instruction" and self._fields.first_key("input"):
            question += "\n" + as_text(self._fields.take("input"), "input")
        history = self._fields.first("history") or []
        if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
            raise UserError("history must be a list of [query, response] pairs")
        messages = []
        for query, response in history:
            messages.append(Message("user", (as_text(query, "a turn"),)))
            messages.append(Message("assistant", (as_text(response, "a turn"),)))
        return [*messages, Message("user", (question,))]

    def _with_reply(self, messages: list[Message]) -> list[Message]:
        """A column that the recipe names as the answer wins over a reply that is found by itself."""
        key = self._fields.first_key(*REPLY)
        named = self._columns.answer and column_key(self._columns.answer)
        if key is None or messages[-1].role == "assistant" or named not in (None, key):
            return messages
        reply = self._fields.peek(key)
        if isinstance(reply, str) and _ENCODED_TURNS.match(reply) and _are_turns(structure_or_text(reply)):
            reply = decoded(structure_or_text(reply))
        if named and not isinstance(reply, str):
            return messages
        if isinstance(reply, str | int | float):
            turns = [Message("assistant", (as_text(reply, key),))]
        elif _are_turns(reply):
            turns = self._turns.conversation(reply if isinstance(reply, list) else [reply])
        else:
            return messages
        self._fields.take(key)
        repeats_the_prompt = any(turn.role == "user" and _wording(turn) == _wording(messages[-1]) for turn in turns)
        if repeats_the_prompt and len(turns) > len(messages):
            return turns
        if turns[0].role != "assistant":
            self._warnings.append(
                f"{key} begins with a {turns[0].role} turn that is not the prompt, and is put after it"
            )
        if key in _TRAINED_ALONE:
            messages = _as_context(messages, key)
        return [*messages, *turns]

    def _with_system(self, messages: list[Message]) -> list[Message]:
        first_user_turn(messages)
        system = self._fields.peek("system")
        if not has_content(system) or (messages[0].role == "system" and messages[0].text != system):
            return messages
        self._fields.take("system")
        return (
            messages if messages[0].role == "system" else [Message("system", (as_text(system, "system"),)), *messages]
        )

    def _with_verdict(self, messages: list[Message]) -> tuple[list[Message], list[str]]:
        """Beside a reply, true or false says whether that reply is good. Also returns the keys that were read so."""
        reply, read = messages[-1], []
        for key in ("label", "kto_tag"):
            verdict = str(self._fields.peek(key)).strip().lower()
            is_the_answer = key == column_key(self._columns.answer or "") or verdict == reply.text.strip().lower()
            # Elsewhere a label of 0 or 1 is a class or an option.
            if key == "kto_tag" or self._fields.first_key("choices", "options", "completion") == "completion":
                verdict = {"0": "false", "1": "true"}.get(verdict, verdict)
            if reply.role != "assistant" or verdict not in ("true", "false") or is_the_answer:
                continue
            self._fields.take(key)
            read.append(key)
            if verdict == "false":
                messages = _as_context(messages, key)
        return messages, read

    # What stands beside it

    def _image_column(self, messages: list[Message]) -> list[ImageRef]:
        listed = self._fields.first(*([self._columns.images] if self._columns.images else IMAGES)) or []
        entries = listed if isinstance(listed, list) else [listed]
        images = [self._turns.image(entry) for entry in entries if entry is not None]
        inline = [location for message in messages for location in message.images]
        if not images and not inline and any(IMAGE_TAG in message.text for message in messages):
            for name, value in self._fields.unread().items():
                if _looks_like_an_image(value):
                    raise UserError(_unread_images(name))
        return [] if [image.location for image in images] == inline else images  # some writers give each twice

    def _video_column(self, messages: list[Message]) -> list[VideoRef]:
        listed = self._fields.first(*([self._columns.videos] if self._columns.videos else VIDEOS)) or []
        entries = [each for each in (listed if isinstance(listed, list) else [listed]) if each is not None]
        names = [each.get("path") if isinstance(each, dict) else each for each in entries]
        if entries and all(isinstance(name, str) and _FRAME_NAME.search(name) for name in names):
            entries = [entries]  # the frames of one video
        videos = [self._turns.video(entry) for entry in entries]
        if any(video.location is None for video in videos):
            raise UserError("a video's object names no file; give it under video")
        inline = [each.location for message in messages for each in message.media if isinstance(each, VideoRef)]
        if not videos and not inline and any(VIDEO_TAG in message.text for message in messages):
            for name, value in self._fields.unread().items():
                if _looks_like_a_video(value):
                    raise UserError(_unread_videos(name))
            self._warnings.append(f"{VIDEO_TAG} stays text, since the row has no video")
        return [] if [video.location for video in videos] == inline else videos

    def _answer(self, value: Any, choices: dict[str, str]) -> tuple[str | None, tuple[str, ...]]:
        """The answer as text, and the answers that it lists, if it lists several."""
        if isinstance(value, list) and len(value) == 1:
            (value,) = value
        if value is None:
            return None, ()
        if isinstance(value, str | int | float):
            return self._one_answer(value, choices), ()
        if not isinstance(value, list | dict):
            return as_text(value, "the answer") if isinstance(value, Decimal) else str(value), ()
        items: list[Any] = value if isinstance(value, list) else [value]
        # Numbers alone make up one answer, such as a box.
        if all(isinstance(item, str | int | float) for item in items) and (choices or str in map(type, items)):
            texts = [self._one_answer(item, choices) for item in items if has_content(item)]
            return json.dumps(texts if choices else value, ensure_ascii=False), tuple(dict.fromkeys(texts))
        return json.dumps(value, ensure_ascii=False, default=str), ()

    def _one_answer(self, value: str | int | float, choices: dict[str, str]) -> str:
        if choices:
            return as_letter(value, choices, self._format.choice_answer, self._warnings)
        return as_text(value, "the answer")

    def _objects(self, messages: list[Message], answer: str | None) -> dict[str, Any] | None:
        """Without a placeholder, `objects` is some other dataset's column."""
        objects = structure_or_text(self._fields.peek("objects"))
        if not has_content(objects):
            replies = [message.text for message in messages if message.role == "assistant"]
            if any(PLACEHOLDER.search(text) and "</bbox>" not in text for text in replies):
                self._warnings.append("a reply has <bbox> or <ref-object>, but the row has no objects to fill it")
            return None
        if not any(PLACEHOLDER.search(text) for text in (*(message.text for message in messages), answer or "")):
            return None
        if not isinstance(objects, dict):
            raise UserError("objects must be an object with the lists ref and bbox")
        self._fields.take("objects")
        return without_nulls(objects)

    def _name_unread(self, sample: Sample, stored_answer: Any) -> None:
        for name, value in self._fields.unread(HARMLESS).items():
            if _only_repeats(column_key(name), value, sample, stored_answer):
                continue
            if column_key(name).startswith("rejected"):
                self._warnings.append(
                    f"the column {name:.60} is not trained: only algorithm.name=dpo takes preferences"
                )
            elif _looks_like_an_image(value):
                self._warnings.append(_unread_images(name))
            elif _looks_like_a_video(value):
                self._warnings.append(_unread_videos(name))
            else:
                self._warnings.append(
                    f"the column {name:.60} reaches neither the prompt nor the answer; name it in data.columns, "
                    "or in data.ignored_columns if that is as it should be"
                )


def _wording(message: Message) -> list[str]:
    return message.text.replace(IMAGE_TAG, " ").replace(VIDEO_TAG, " ").split()


def _as_context(messages: list[Message], key: str) -> list[Message]:
    return [replace(each, marked_by=key) if each.role == "assistant" else each for each in messages]


def _listed_answers(answers: Any) -> Any:
    """The column `answers` as texts: SQuAD has them under `text`, and VQAv2 has an object for each."""
    if isinstance(answers, dict) and isinstance(answers.get("text"), list):
        answers = answers["text"]
    if not isinstance(answers, list):
        return answers
    items = [item.get("answer", item) if isinstance(item, dict) else item for item in answers]
    return [as_text(item, "an answer") if isinstance(item, int | float) else item for item in items] or None


def _are_turns(value: Any) -> bool:
    turns = value if isinstance(value, list) else [value]
    return bool(turns) and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)


def _only_repeats(key: str, value: Any, sample: Sample, stored_answer: Any) -> bool:
    """Whether a column that was passed over says nothing that the sample does not."""
    if key in PROMPT and isinstance(value, str):
        return any(value.replace(IMAGE_TAG, "").strip() in message.text for message in sample.messages)
    if key in IMAGES:
        return (value if isinstance(value, list) else [value]) == sample.images
    return key in (*ANSWER, *REPLY) and value in (stored_answer, sample.answer, sample.messages[-1].text)


def _looks_like_an_image(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return bool(_IMAGE_NAME.search(value)) if isinstance(value, str) else isinstance(value, dict) and "bytes" in value


def _unread_images(column: str) -> str:
    return f"the column {column:.60} seems to hold images, but is not read; set data.columns.images={column:.60}"


def _looks_like_a_video(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, str) and bool(_VIDEO_NAME.search(value))


def _unread_videos(column: str) -> str:
    return f"the column {column:.60} seems to hold videos, but is not read; set data.columns.videos={column:.60}"
