"""A conversation with its images and its answer, whichever shape of record it came from."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from nemo_ext.config.data import QUESTION_SLOT
from nemo_ext.errors import UserError


@dataclass(frozen=True)
class ImageRef:
    """A path, URL, base64 text or the bytes. None stands for the next entry of the row's image column."""

    location: str | bytes | None


type Part = str | ImageRef


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[Part, ...]
    extras: dict[str, Any] = field(default_factory=dict)  # for the chat template: tool calls, reasoning

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def images(self) -> list[str | bytes]:
        return [part.location for part in self.parts if isinstance(part, ImageRef) and part.location]


@dataclass(frozen=True)
class Sample:
    id: str  # the file and row
    source: str
    messages: tuple[Message, ...]
    answer: str | None = None
    row: dict[str, Any] = field(default_factory=dict)
    tools: list[Any] | None = None

    @property
    def images(self) -> list[str | bytes]:
        return [image for message in self.messages for image in message.images]

    def as_text(self) -> list[dict[str, str]]:
        return [{"role": message.role, "content": message.text} for message in self.messages]

    def as_prompt(self) -> "Sample":
        """Without a last assistant turn, which becomes the answer if the row has no other."""
        if self.messages[-1].role != "assistant":
            return self
        answer = self.messages[-1].text if self.answer is None else self.answer
        return replace(self, messages=self.messages[:-1], answer=answer)

    def as_demonstration(self) -> "Sample":
        """With the answer as a last assistant turn, if the conversation waits for one."""
        if self.messages[-1].role == "assistant" or self.answer is None:
            return self
        return replace(self, messages=(*self.messages, Message("assistant", (self.answer,))))

    def with_prompts(self, system_prompt: str | None, template: str | None) -> "Sample":
        messages = list(self.messages)
        if template is not None:
            before, after = QUESTION_SLOT.split(template)
            first = first_user_turn(messages)
            messages[first] = replace(messages[first], parts=(before, *messages[first].parts, after))
        if system_prompt and messages[0].role != "system":
            messages.insert(0, Message("system", (system_prompt,)))
        return replace(self, messages=tuple(messages))


def first_user_turn(messages: Sequence[Message]) -> int:
    for index, message in enumerate(messages):
        if message.role == "user":
            return index
    raise UserError("the conversation has no user turn")
