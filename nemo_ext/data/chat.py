"""Conversations become token ids through the checkpoint's own template."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.token_columns import TURN_WEIGHTS
from nemo_ext.core.trajectory import Image, ImageSpan, Trajectory, Video
from nemo_ext.data.grounding import GROUNDING_TOKENS, BoxForm
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.sample import Message, Sample, VideoRef
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.data.videos import VideoReader

# Put inside control tokens that a user typed, so that only the template's own are recognised after rendering.
# Unicode reserves this code point for a program's internal use.
_TYPED = "\ufdd0"
_NOT_A_CHARACTER = re.compile(f"[{_TYPED}\ud800-\udfff]")
_THINK_TAG = re.compile("</?think>")
_OPENING = (Message("user", ("?",)), Message("assistant", ("!",)))

type MakeResizer = Callable[[Tokenizer, int | None, int | None], ImageResizer]
type MakeVideoReader = Callable[[Tokenizer, Data], VideoReader | None]


class ChatEncoder:
    """A checkpoint's tokenizer and image resizing, with the turn markers learnt from its template."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        image_token_id: int | None = None,
        make_resizer: MakeResizer | None = None,
        box_form: BoxForm | None = None,
        make_video_reader: MakeVideoReader | None = None,
    ) -> None:
        self.tokenizer, self._make_resizer, self.box_form = tokenizer, make_resizer, box_form
        self._image_token_id, self._make_video_reader = image_token_id, make_video_reader
        longest_first = sorted(tokenizer.control_ids, key=len, reverse=True)
        self._control = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        self._known_pieces: dict[str, list[int]] | None = None
        self._learn_turn_markers()

    def with_options(self, options: dict[str, Any]) -> "ChatEncoder":
        """One whose template gets these variables."""
        tokenizer = self.tokenizer.with_options(self._mark_typed(options))
        return ChatEncoder(tokenizer, self._image_token_id, self._make_resizer, self.box_form, self._make_video_reader)

    def remembering(self) -> "ChatEncoder":
        """One that tokenises each stretch of text between two control tokens only once, and keeps them all."""
        changed = copy.copy(self)
        changed._known_pieces = {}
        return changed

    @property
    def why_no_images(self) -> str:
        """For where there is no resizer."""
        return "the model is text-only" if self._image_token_id is None else self.tokenizer.why_no_images

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the template has a place of its own for an assistant's reasoning."""
        return self._shows([_OPENING[0], Message("assistant", ("!",), {"reasoning_content": _TYPED})])

    @cached_property
    def shows_later_system_messages(self) -> bool:
        """Some templates drop or refuse one that is not the first turn."""
        return self._shows([*_OPENING, Message("system", (_TYPED,)), _OPENING[0]])

    def resizer(self, settings: Data) -> ImageResizer | None:
        """None for a checkpoint without an image processor."""
        if self._make_resizer is None or self.tokenizer.image_processor is None:
            return None
        return self._make_resizer(self.tokenizer, settings.min_pixels, settings.max_pixels)

    def require_resizer(self, settings: Data) -> ImageResizer:
        """Like `resizer`, but raises UserError where the checkpoint cannot take images."""
        if (resizer := self.resizer(settings)) is None:
            raise UserError(f"images are needed, but {self.why_no_images}")
        return resizer

    def video_reader(self, settings: Data) -> VideoReader | None:
        """None for a checkpoint that takes no video."""
        if self._make_video_reader is None or self.tokenizer.image_processor is None:
            return None
        return self._make_video_reader(self.tokenizer, settings)

    def prompt(self, sample: Sample, images: Sequence[Image]) -> Trajectory:
        """The conversation with an open assistant turn, and nothing to train on yet."""
        return self._tokenize(self._render(sample, open_turn=True, images=images), images, targets=[])

    def conversation(self, sample: Sample, images: Sequence[Image]) -> Trajectory:
        """The whole conversation. Each assistant turn that is not marked is a target, with the token that ends it."""
        text = self._render(sample, open_turn=False, images=images)
        targets = [turn.span(1) for turn in self._assistant_turn.finditer(text)]
        turns = [message for message in sample.messages if message.role == "assistant"]
        marks = [turn.marked_by or "a turn's weight" for turn in turns if turn.marked_by or turn.weight != 1]
        if not marks:
            return self._tokenize(text, images, targets)
        if len(targets) != len(turns):
            raise UserError(f"the chat template merges or drops assistant turns, so {marks[0]} cannot be applied")
        trained = {span: turn.weight for span, turn in zip(targets, turns, strict=True) if not turn.marked_by}
        tokens = self._tokenize(text, images, list(trained))
        if all(weight == 1 for weight in trained.values()):
            return tokens
        lengths = [stop - start for start, stop in tokens.runs() if tokens.is_target[start]]
        return replace(tokens, columns={TURN_WEIGHTS: np.repeat(np.array([*trained.values()], np.float32), lengths)})

    def left_out(self, sample: Sample) -> list[str]:
        """A warning for each kind of text in the sample that the template does not show."""
        if [message.role for message in sample.messages] in (["user"], ["system", "user"]):
            return []
        text, position, warnings = self._render(sample, open_turn=False).replace(_TYPED, ""), 0, []
        for index, message in enumerate(sample.messages):
            for kind, piece in _pieces_to_show(message, is_first=index == 0):
                if (found := text.find(piece, position)) < 0:
                    warnings.append(f"the model's chat template leaves out {kind}")
                else:
                    position = found + len(piece)
        return warnings

    def trains_an_empty_thought(self, tokens: Trajectory) -> bool:
        """Whether the template opens a thought, and a target's first act is to close it."""
        if not self.prefill.rstrip().endswith("<think>"):
            return False
        openings = (tokens.token_ids[start:stop][:4] for start, stop in tokens.runs() if tokens.is_target[start])
        return any(self.tokenizer.decode(ids.tolist()).lstrip().startswith("</think>") for ids in openings)

    def continuation(self, messages: Sequence[Message], images: Sequence[Image]) -> Trajectory:
        """What the template puts between the token that ends one assistant turn and the start of the next."""
        text = self._render(Sample("", "", (*_OPENING, *messages)), open_turn=True, images=images)
        turn = self._assistant_turn.search(text)
        assert turn is not None
        return self._tokenize(text[turn.end() :], images, targets=[])

    def turn_ids(self, message: Message) -> np.ndarray:
        """The ids that would have been sampled for this assistant turn."""
        tokens = self.conversation(Sample("", "", (_OPENING[0], message)), [])
        return tokens.token_ids[tokens.is_target]

    def _shows(self, messages: Sequence[Message]) -> bool:
        try:
            return _TYPED in self.tokenizer.render([self._for_template(message) for message in messages])
        except UserError:
            return False

    def _learn_turn_markers(self) -> None:
        """Ask the template how it opens and ends an assistant turn, and what it writes on the model's behalf."""
        # Some templates show nothing for content that is a plain string.
        self._takes_strings = _TYPED in self.tokenizer.render([{"role": "user", "content": _TYPED}])
        user, assistant = (self._for_template(each) for each in (_OPENING[0], Message("assistant", (_TYPED,))))
        asked = self.tokenizer.render([user])
        start = len(asked)
        self._shows_tools = asked != self.tokenizer.render(
            [user], tools=[{"type": "function", "function": {"name": "f"}}]
        )
        call = {"type": "function", "function": {"name": _TYPED, "arguments": {}}}
        calling = self._for_template(Message("assistant", ("!",), {"tool_calls": [call]}))
        self._shows_calls = _TYPED in self.tokenizer.render([user, calling])
        opening = self.tokenizer.render([user], open_turn=True)[start:]
        before, _, after = self.tokenizer.render([user, assistant, user])[start:].partition(_TYPED)
        header = os.path.commonprefix([opening, before])  # noqa: RUF071 - text, not paths
        end = self._control.search(after)
        if end is None or not (self._control.search(header) or end[0] in asked):
            raise UserError("the chat template does not mark assistant turns with special tokens")
        self.prefill = opening.removeprefix(header)
        self.end_of_turn_id = self.tokenizer.control_ids[end[0]]
        # A header of plain words, which a user could type, counts only right after the end of a turn.
        anchor = "" if self._control.search(header) else f"(?<={re.escape(asked[asked.rindex(end[0]) :])})"
        pattern = f"{anchor}{re.escape(header)}(?:{re.escape(self.prefill)})?(.*?{re.escape(end[0])})"
        self._assistant_turn = re.compile(pattern, re.DOTALL)

    def _render(self, sample: Sample, open_turn: bool, images: Sequence[Image] = ()) -> str:
        if sample.tools and not self._shows_tools:
            raise UserError("the model's chat template has no place for tools; tools.dialect=openthinkimg needs none")
        if not self._shows_calls and any("tool_calls" in message.extras for message in sample.messages):
            raise UserError("the model's chat template would drop tool_calls; write the calls in the turn's text")
        messages = self._mark_typed([self._for_template(message) for message in sample.messages])
        parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
        videos = (image for image in images if isinstance(image, Video))
        for part, video in zip([part for part in parts if part["type"] == "video"], videos, strict=False):
            if video.text is not None:
                part.update(type="text", text=video.text)
        return self.tokenizer.render(messages, open_turn=open_turn, tools=self._mark_typed(sample.tools))

    def _mark_typed(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._mark_typed(key): self._mark_typed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._mark_typed(item) for item in value]
        if not isinstance(value, str):
            return value
        if invalid := _NOT_A_CHARACTER.search(value):
            raise UserError(f"the text holds U+{ord(invalid[0]):04X}, which is not a Unicode character")
        return self._control.sub(_marked, value)

    def _pieces(self, text: str) -> Iterator[tuple[int, str]]:
        offset = 0
        for piece in self._control.split(text):
            if piece:
                yield offset, piece
            offset += len(piece)

    def _encode(self, piece: str) -> list[int]:
        if piece in self.tokenizer.control_ids:
            return [self.tokenizer.control_ids[piece]]
        known = {} if self._known_pieces is None else self._known_pieces
        if piece not in known:
            known[piece] = self.tokenizer.encode(piece.replace(_TYPED, ""), controls_as_text=_TYPED in piece)
        return known[piece]

    def _tokenize(self, text: str, images: Sequence[Image], targets: list[tuple[int, int]]) -> Trajectory:
        ids: list[int] = []
        is_target: list[bool] = []
        spans: list[ImageSpan] = []
        places = 0
        for offset, piece in self._pieces(text):
            piece_ids = self._encode(piece)
            context = len(piece_ids)
            image = images[places] if places < len(images) else None
            placeholder = image.placeholder if isinstance(image, Video) else self._image_token_id
            if placeholder is not None and piece_ids == [placeholder]:
                if image:
                    spans.append(ImageSpan(len(ids), image))
                    piece_ids = image.token_ids(placeholder)
                    context = len(piece_ids)
                places += 1
            else:
                for start, stop in targets:
                    if start < offset + len(piece) and offset < stop:
                        # A token that straddles the header and the answer belongs to the answer.
                        header_ids = self._encode(piece[: max(start - offset, 0)])
                        context = sum(a == b for a, b in zip(header_ids, piece_ids, strict=False))
            ids += piece_ids
            is_target += [False] * context + [True] * (len(piece_ids) - context)
        if places != len(images):
            kinds = "images and videos" if any(isinstance(image, Video) for image in images) else "images"
            raise UserError(
                f"the chat template shows {places} of {len(images)} {kinds}; put them in user or tool turns"
            )
        return Trajectory(np.array(ids, np.int64), np.array(is_target, bool), tuple(spans))

    def _for_template(self, message: Message) -> dict[str, Any]:
        content: list[dict[str, str]] = []
        for part in filter(None, message.parts):
            if not isinstance(part, str):
                content.append({"type": "video" if isinstance(part, VideoRef) else "image"})
            elif content and content[-1]["type"] == "text":
                content[-1]["text"] += part  # joined first, or two parts could spell a control token together
            else:
                content.append({"type": "text", "text": part})
        if self._takes_strings and all(item["type"] == "text" for item in content):
            return {"role": message.role, "content": message.text, **message.extras}
        return {"role": message.role, "content": content or [{"type": "text", "text": ""}], **message.extras}


def _marked(token: re.Match) -> str:
    return token[0] if token[0] in GROUNDING_TOKENS else token[0][0] + _TYPED + token[0][1:]


def _pieces_to_show(message: Message, is_first: bool) -> Iterator[tuple[str, str]]:
    """A turn's texts in order, each with what a warning would call it. Templates re-space reasoning."""
    if reasoning := message.extras.get("reasoning_content", "").strip():
        yield "reasoning_content; to train it, put it in the content or use a Thinking model", reasoning
    kind = "a system message that is not the first turn" if message.role == "system" and not is_first else None
    for part in message.parts:
        if isinstance(part, str):
            *thoughts, said = _THINK_TAG.split(part)
            yield from (("the reasoning of earlier turns", text.strip()) for text in thoughts)
            yield kind or f"the text of a turn of role {message.role}", said.strip()


def printable(text: str) -> str:
    """For text that cannot be refused, such as a tool's: what is not a character becomes U+FFFD."""
    return _NOT_A_CHARACTER.sub("\ufffd", text)
