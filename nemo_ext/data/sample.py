"""A conversation with its images and its answer, whichever shape of record it came from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_ext.config.data import QUESTION_SLOT
from nemo_ext.core.errors import UserError

# Not the {A} of \boxed{A} or \frac{x}{A}.
_CHOICE_SLOT = re.compile(r"(?<![\w}])\{(choices|options|[A-Z])\}")


@dataclass(frozen=True)
class ImageSize:
    """What one image of a row asks for itself, in the terms of qwen-vl-utils."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None


@dataclass(frozen=True)
class ImageRef:
    """A path, URL, base64 text or the bytes. None stands for the next entry of the row's image column."""

    location: str | bytes | None
    size: ImageSize | None = None


@dataclass(frozen=True)
class VideoOptions:
    """What one video of a row asks for itself, in the terms of qwen-vl-utils. Times are in seconds."""

    fps: float | None = None
    nframes: int | None = None
    min_frames: int | None = None
    max_frames: int | None = None
    video_start: float | None = None
    video_end: float | None = None
    sample_fps: float | None = None  # the rate of a list of frames
    min_pixels: int | None = None
    max_pixels: int | None = None
    total_pixels: int | None = None
    resized_height: int | None = None
    resized_width: int | None = None

    @property
    def asks_for_a_size(self) -> bool:
        """Whether any of them is about pixels."""
        return any((self.min_pixels, self.max_pixels, self.total_pixels, self.resized_height, self.resized_width))

    def over(self, other: "VideoOptions") -> "VideoOptions":
        """Its own, and the other's where it has none."""
        return replace(other, **{key: value for key, value in vars(self).items() if value is not None})


@dataclass(frozen=True)
class VideoRef:
    """A file, given as an image is, or a tuple of frames. None stands for the next entry of the row's video column."""

    location: str | bytes | tuple[str | bytes, ...] | None
    options: VideoOptions = VideoOptions()

    @property
    def files(self) -> tuple[str | bytes, ...]:
        """Its one file, or its frames."""
        return self.location if isinstance(self.location, tuple) else (self.location or "",)

    @property
    def name(self) -> str:
        """For messages."""
        first = self.files[0]
        return first if isinstance(first, str) and len(first) < 200 and not first.startswith("data:") else "in the row"


type Part = str | ImageRef | VideoRef


@dataclass(frozen=True)
class Message:
    """One turn."""

    role: str
    parts: tuple[Part, ...]
    extras: dict[str, Any] = field(default_factory=dict)  # for the chat template: tool calls, reasoning
    marked_by: str | None = None  # the key that makes an assistant turn context, and not a target
    weight: float = 1.0  # of an assistant turn's loss, in SFT

    @property
    def text(self) -> str:
        """Its text parts joined, with nothing in place of the images."""
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def image_refs(self) -> list[ImageRef]:
        """Its images in order, less any placeholder that has none."""
        return [part for part in self.parts if isinstance(part, ImageRef) and part.location]

    @property
    def media(self) -> list[ImageRef | VideoRef]:
        """Its images and videos in order, likewise."""
        return [part for part in self.parts if not isinstance(part, str) and part.location]

    @property
    def images(self) -> list[str | bytes]:
        """The location or the bytes of each image, in order."""
        return [image.location for image in self.image_refs if image.location]


@dataclass(frozen=True)
class Sample:
    """One row, with all that was read from it."""

    id: str  # the file and row
    source: str
    messages: tuple[Message, ...]
    answer: str | None = None
    row: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None
    accepted: tuple[str, ...] = ()  # where `answer` is a list of answers, any of which is right
    answer_is_named: bool = False  # by data.columns.answer, so that nothing else stands in for it
    choices: dict[str, str] = field(default_factory=dict)  # by letter; `with_prompts` puts them in the prompt
    objects: dict[str, Any] | None = None  # what fills <ref-object> and <bbox>, once the model is known
    rejected: tuple[Message, ...] | None = None  # of a preference pair, the other conversation; empty if it is the same
    is_generated: bool = False  # by `generate`, so it already holds a recipe's prompts and tools
    warnings: tuple[str, ...] = ()  # what was not read as written; the same words for every such row

    @property
    def image_refs(self) -> list[ImageRef]:
        """Those of all its messages, in order."""
        return [image for message in self.messages for image in message.image_refs]

    @property
    def images(self) -> list[str | bytes]:
        """The location or the bytes of each image in the conversation, in order."""
        return [image for message in self.messages for image in message.images]

    @property
    def media(self) -> list[ImageRef | VideoRef]:
        """The images and videos of all its messages, in order."""
        return [each for message in self.messages for each in message.media]

    @property
    def videos(self) -> list[VideoRef]:
        """The videos among those."""
        return [each for each in self.media if isinstance(each, VideoRef)]

    def as_text(self) -> list[dict[str, str]]:
        """The turns without their images."""
        return [{"role": message.role, "content": message.text} for message in self.messages]

    def warned(self, *warnings: str) -> "Sample":
        """With further warnings."""
        return replace(self, warnings=(*self.warnings, *warnings)) if warnings else self

    def as_prompt(self) -> "Sample":
        """Without a last assistant turn, which becomes the answer if the row has no other."""
        if self.is_generated:  # all from its first sampled turn on is an answer
            is_sampled = [each.role == "assistant" and not each.marked_by for each in self.messages]
            return replace(self, messages=self.messages[: [*is_sampled, True].index(True)])
        *earlier, last = self.messages
        if last.role != "assistant":
            return self
        prompt, reply = replace(self, messages=tuple(earlier)), last.text
        if reply == self.answer or not (reply.strip() or last.extras):
            return prompt
        if last.marked_by:
            return prompt.warned(f"the last assistant turn is marked by {last.marked_by}, so it is not the answer")
        if self.answer is not None or self.answer_is_named:
            return prompt.warned("the last assistant turn is not used: RL takes the answer from its own column")
        if not reply.strip():
            return prompt.warned("the last assistant turn has no text, so it is not the answer")
        letters = [letter for letter, text in self.choices.items() if text.strip() == reply.strip()]
        return replace(prompt, answer=letters[0] if letters and reply not in self.choices else reply)

    def as_demonstration(self) -> "Sample":
        """With the answer as a last assistant turn, if the conversation waits for one."""
        if self.answer is None or self.is_generated:
            return self
        if self.messages[-1].role == "assistant":
            if self.messages[-1].text == self.answer:
                return self
            return self.warned("the answer is not trained: SFT trains the row's own last assistant turn")
        if self.accepted:
            reply = Message("assistant", (self.accepted[0],))
            return replace(self, messages=(*self.messages, reply)).warned("SFT trains the first of several answers")
        return replace(self, messages=(*self.messages, Message("assistant", (self.answer,))))

    def with_prompts(self, system_prompt: str | None, template: str | None, images_first: bool = False) -> "Sample":
        """As the model is asked: with the choices, the recipe's template and its system prompt."""
        messages = list(self.messages)
        before, after = QUESTION_SLOT.split(template) if template is not None else ("", "")
        placed = set(_CHOICE_SLOT.findall(f"{before} {after}"))
        if not placed & {"choices", "options"}:
            messages = _with_choices(messages, {key: text for key, text in self.choices.items() if key not in placed})

        first = first_user_turn(messages)
        parts, leading = list(messages[first].parts), []
        if images_first:
            leading = [part for part in parts if not isinstance(part, str)]
            parts = [part for part in parts if isinstance(part, str)]
        wrapped = (*leading, self._filled(before), *parts, self._filled(after))
        messages[first] = replace(messages[first], parts=tuple(filter(None, wrapped)))
        if system_prompt and messages[0].role != "system":
            messages.insert(0, Message("system", (system_prompt,)))
        return replace(self, messages=tuple(messages))

    def _filled(self, template: str) -> str:
        def filling(slot: re.Match) -> str:
            if len(slot[1]) > 1:
                return _lettered(self.choices)
            return self.choices.get(slot[1], "") if self.choices else slot[0]

        return _CHOICE_SLOT.sub(filling, template)


def first_user_turn(messages: Sequence[Message]) -> int:
    """Its place among the messages."""
    for index, message in enumerate(messages):
        if message.role == "user":
            return index
    raise UserError("the conversation has no user turn")


def why_nothing_to_learn(sample: Sample) -> str | None:
    """For SFT and DPO."""
    turns = [message for message in sample.messages if message.role == "assistant"]
    if sample.rejected == ():
        return "has the same answer as chosen and as rejected"
    if not turns:
        return "has no assistant turn to learn from"
    if all(turn.marked_by for turn in turns):
        return f"has no assistant turn to learn from, since its {turns[-1].marked_by} says not to"
    return None


def count_characters(sample: Sample) -> int:
    """About as many as the model would be shown."""
    in_turns = sum(len(message.text) + len(str(message.extras)) for message in sample.messages)
    return in_turns + len(str(sample.tools))


def _with_choices(messages: list[Message], choices: dict[str, str]) -> list[Message]:
    """After the last question, unless that lists them itself."""
    last = max(index for index, message in enumerate(messages) if message.role == "user")
    question = messages[last]
    listings = (rf"(?<!\w){letter}[.):]+\s*{re.escape(text)}" for letter, text in choices.items())
    if all(re.search(listing, question.text) for listing in listings):
        return messages
    asked = replace(question, parts=(*question.parts, f"\n{_lettered(choices)}"))
    return [*messages[:last], asked, *messages[last + 1 :]]


def _lettered(choices: dict[str, str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in choices.items())
