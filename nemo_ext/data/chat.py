"""Tokenises conversations with the checkpoint's chat template, and marks the tokens that carry loss.

The template is probed with short test conversations to find how it opens and ends an assistant turn. Special tokens
that appear in a message's text are tokenised as ordinary text, so that they cannot be mistaken for the template's own.
The grounding tokens, which mark object names and boxes, are the exception.
"""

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
from nemo_ext.data.grounding import GROUNDING_TOKENS, BoxFormat
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.sample import Message, Sample, VideoRef, first_user_turn
from nemo_ext.data.tokenizer import Tokenizer
from nemo_ext.data.videos import VideoReader

# Inserted into the special tokens in a message's text, so that only the template's own are recognised after rendering.
# It also serves as a marker when probing the template. Unicode reserves this code point for a program's internal use.
_ESCAPE = "\ufdd0"
_NOT_A_CHARACTER = re.compile(f"[{_ESCAPE}\ud800-\udfff]")
_THINK_TAG = re.compile("</?think>")
_OPENING = (Message("user", ("?",)), Message("assistant", ("!",)))  # a dummy first exchange

type MakeResizer = Callable[[Tokenizer, int | None, int | None], ImageResizer]
type MakeVideoReader = Callable[[Tokenizer, Data], VideoReader | None]


class ChatEncoder:
    """Turns conversations into token ids, a loss mask and image positions, using a checkpoint's chat template.

    The encoder also creates the model's image resizer and video reader. `end_of_turn_id` is the token that ends an
    assistant turn. `turn_opening` is the generation prompt, and `prefill` is any text that it has after the assistant's
    header, such as `<think>`.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        image_token_id: int | None = None,
        make_resizer: MakeResizer | None = None,
        box_format: BoxFormat | None = None,
        make_video_reader: MakeVideoReader | None = None,
    ) -> None:
        self.tokenizer, self._make_resizer, self.box_format = tokenizer, make_resizer, box_format
        self._image_token_id, self._make_video_reader = image_token_id, make_video_reader
        longest_first = sorted(tokenizer.special_token_ids, key=len, reverse=True)
        self._control = re.compile("(" + "|".join(map(re.escape, longest_first)) + ")")
        self._piece_cache: dict[str, list[int]] | None = None
        self._learn_turn_markers()

    def with_options(self, options: dict[str, Any]) -> "ChatEncoder":
        """Returns a new encoder that passes `options` as variables to the chat template, such as `enable_thinking`."""
        tokenizer = self.tokenizer.with_options(self._escape_special_tokens(options))
        return ChatEncoder(
            tokenizer, self._image_token_id, self._make_resizer, self.box_format, self._make_video_reader
        )

    def with_token_cache(self) -> "ChatEncoder":
        """Returns a copy of the encoder that caches the token ids of each piece of text between two special tokens.

        A conversation that is encoded again with more turns then has only its new text tokenised. The cache is never
        trimmed.
        """
        changed = copy.copy(self)
        changed._piece_cache = {}
        return changed

    @property
    def why_no_images(self) -> str:
        """Why the model cannot take images, for error messages. Meaningful only if `resizer` returns None."""
        return "the model is text-only" if self._image_token_id is None else self.tokenizer.why_no_images

    @cached_property
    def shows_reasoning(self) -> bool:
        """Whether the chat template renders the `reasoning_content` field of an assistant message."""
        return self._shows([_OPENING[0], Message("assistant", ("!",), {"reasoning_content": _ESCAPE})])

    @cached_property
    def shows_later_system_messages(self) -> bool:
        """Whether the chat template renders a system message that is not the first turn. Some drop or reject it."""
        return self._shows([*_OPENING, Message("system", (_ESCAPE,)), _OPENING[0]])

    def resizer(self, settings: Data) -> ImageResizer | None:
        """Creates the model's image resizer with the recipe's pixel limits. Returns None if it takes no images."""
        if self._make_resizer is None or self.tokenizer.image_processor is None:
            return None
        return self._make_resizer(self.tokenizer, settings.min_pixels, settings.max_pixels)

    def require_resizer(self, settings: Data) -> ImageResizer:
        """Creates the model's image resizer from the recipe's limits. Raises `UserError` if it takes no images."""
        if (resizer := self.resizer(settings)) is None:
            raise UserError(f"images are needed, but {self.why_no_images}")
        return resizer

    def video_reader(self, settings: Data) -> VideoReader | None:
        """Creates the model's video reader with the recipe's video settings. Returns None if it takes no video."""
        if self._make_video_reader is None or self.tokenizer.image_processor is None:
            return None
        return self._make_video_reader(self.tokenizer, settings)

    def prompt(self, sample: Sample, images: Sequence[Image]) -> Trajectory:
        """Tokenises a dataset row's conversation as a prompt for generation, up to the opening of an assistant turn.

        No token carries loss. `images` are the sample's resized images and videos, in order.
        """
        return self._tokenize(self._render(sample, open_turn=True, images=images), images, targets=[])

    def conversation(self, sample: Sample, images: Sequence[Image]) -> Trajectory:
        """Tokenises a whole conversation as one sequence, with the loss on its assistant turns.

        Each assistant turn is trained together with its end-of-turn token, unless the dataset row excludes it from the
        loss. If a trained turn has a weight other than 1, the result has each trained token's weight under
        `TURN_WEIGHTS`. `images` are the sample's resized images and videos, in order.
        """
        text = self._render(sample, open_turn=False, images=images)
        targets = [turn.span(1) for turn in self._assistant_turn.finditer(text)]
        turns = [message for message in sample.messages if message.role == "assistant"]
        marks = [
            turn.loss_excluded_by or "a turn's weight" for turn in turns if turn.loss_excluded_by or turn.weight != 1
        ]
        if not marks:
            return self._tokenize(text, images, targets)
        if len(targets) != len(turns):
            raise UserError(f"the chat template merges or drops assistant turns, so {marks[0]} cannot be applied")
        trained = {span: turn.weight for span, turn in zip(targets, turns, strict=True) if not turn.loss_excluded_by}
        return self._with_weights(text, images, trained)

    def branches(self, sample: Sample, images: Sequence[Image]) -> list[Trajectory]:
        """Tokenises a conversation for supervised training, so that each assistant turn is trained as if it were last.

        Most templates write a turn in the same way whatever follows it, and then the result is the one sequence of
        `conversation`. A template that thinks drops a turn's reasoning once the user has spoken again. Such a turn
        gets a sequence of its own, a branch, and is only context in the later ones. The branches are in the order of
        their turns, and every trained turn carries loss in exactly one.
        """
        places = [index for index, message in enumerate(sample.messages) if message.role == "assistant"]
        if places in ([], [len(sample.messages) - 1]):
            return [self.conversation(sample, images)]
        # Each branch's text and images, and the weights of its trained turns by their range of characters.
        found: list[tuple[str, Sequence[Image], dict[tuple[int, int], float]]] = []
        found.append((self._render(sample, open_turn=False, images=images), images, {}))
        for number, place in reversed(list(enumerate(places))):
            if (turn := sample.messages[place]).loss_excluded_by:
                continue
            so_far = _up_to(sample, place)
            shown = images[: len(so_far.media)]
            text = self._render(so_far, open_turn=False, images=shown)
            spans = [each.span(1) for each in self._assistant_turn.finditer(text)]
            if len(spans) != sum(message.role == "assistant" for message in so_far.messages):
                return [self.conversation(sample, images)]  # the template merges turns, so none stands alone
            start, stop = spans[number]
            if not found[-1][0].startswith(text[:stop]):
                found.append((text, shown, {}))
            found[-1][2][start, stop] = turn.weight
        trained = [self._with_weights(*branch) for branch in reversed(found) if branch[2]]
        return trained or [self.conversation(sample, images)]

    def dropped_text_warnings(self, sample: Sample, is_trained: bool) -> list[str]:
        """Returns a warning for each text in a conversation that the chat template drops, such as earlier reasoning.

        If the conversation `is_trained`, an assistant turn loses only what is also missing from its own branch.
        """
        if [message.role for message in sample.messages] in (["user"], ["system", "user"]):
            return []
        dropped = self._dropped_text(sample)
        for index in {index for index, _ in dropped}:
            turn = sample.messages[index]
            if is_trained and turn.role == "assistant" and not turn.loss_excluded_by:
                alone = self._dropped_text(_up_to(sample, index))
                dropped = [each for each in dropped if each[0] != index or each in alone]
        return [f"the model's chat template leaves out {kind}" for _, kind in dropped]

    def _dropped_text(self, sample: Sample) -> list[tuple[int, str]]:
        """Returns the message's index and a description for each text that is missing from a rendered conversation."""
        text, position, dropped = self._render(sample, open_turn=False).replace(_ESCAPE, ""), 0, []
        for index, message in enumerate(sample.messages):
            for kind, piece in _pieces_to_show(message, is_first=index == 0):
                if (found := text.find(piece, position)) < 0:
                    dropped.append((index, kind))
                else:
                    position = found + len(piece)
        return dropped

    def trains_empty_reasoning(self, tokens: Trajectory) -> bool:
        """Whether a tokenised conversation would train the model to write an empty reasoning block.

        That happens if the generation prompt ends with `<think>` and a trained turn begins with `</think>`.
        """
        if not self.prefill.rstrip().endswith("<think>"):
            return False
        openings = (tokens.token_ids[start:stop][:4] for start, stop in tokens.runs() if tokens.is_target[start])
        return any(self.tokenizer.decode(ids.tolist()).lstrip().startswith("</think>") for ids in openings)

    def continuation(self, messages: Sequence[Message], images: Sequence[Image]) -> Trajectory:
        """Tokenises the messages between two assistant turns, such as tool results, to append to a
        trajectory.

        The result starts just after one assistant turn's end-of-turn token, and ends with the generation prompt for the
        next. No token carries loss.
        """
        text = self._render(Sample("", "", (*_OPENING, *messages)), open_turn=True, images=images)
        turn = self._assistant_turn.search(text)
        assert turn is not None
        return self._tokenize(text[turn.end() :], images, targets=[])

    def turn_ids(self, message: Message) -> np.ndarray:
        """Returns the token ids that the model would generate for an assistant message, with its end-of-turn
        token.
        """
        tokens = self.conversation(Sample("", "", (_OPENING[0], message)), [])
        return tokens.token_ids[tokens.is_target]

    def _shows(self, messages: Sequence[Message]) -> bool:
        """Whether the chat template accepts `messages` and renders the probe character (`_ESCAPE`) in one of them."""
        try:
            return _ESCAPE in self.tokenizer.render([self._for_template(message) for message in messages])
        except UserError:
            return False

    def _learn_turn_markers(self) -> None:
        """Probes the chat template to find how it opens and ends an assistant turn, and whether it renders tools.

        Sets `turn_opening`, `prefill`, `end_of_turn_id` and the pattern that finds assistant turns in rendered text.
        Raises `UserError` if the template does not delimit those turns with special tokens.
        """
        # Some templates render only a list of parts, and nothing for content that is a plain string.
        self._takes_strings = _ESCAPE in self.tokenizer.render([{"role": "user", "content": _ESCAPE}])
        user, assistant = (self._for_template(each) for each in (_OPENING[0], Message("assistant", (_ESCAPE,))))
        asked = self.tokenizer.render([user])
        start = len(asked)
        self._shows_tools = asked != self.tokenizer.render(
            [user], tools=[{"type": "function", "function": {"name": "f"}}]
        )
        call = {"type": "function", "function": {"name": _ESCAPE, "arguments": {}}}
        calling = self._for_template(Message("assistant", ("!",), {"tool_calls": [call]}))
        self._shows_calls = _ESCAPE in self.tokenizer.render([user, calling])
        opening = self.tokenizer.render([user], open_turn=True)[start:]
        before, _, after = self.tokenizer.render([user, assistant, user])[start:].partition(_ESCAPE)
        header = os.path.commonprefix([opening, before])  # noqa: RUF071 - text, not paths
        end = self._control.search(after)
        if end is None or not (self._control.search(header) or end[0] in asked):
            raise UserError("the chat template does not mark assistant turns with special tokens")
        self.turn_opening, self.prefill = opening, opening.removeprefix(header)
        self.end_of_turn_id = self.tokenizer.special_token_ids[end[0]]
        # A user could type an assistant header that has no special token, so it only matches right after a turn ends.
        anchor = "" if self._control.search(header) else f"(?<={re.escape(asked[asked.rindex(end[0]) :])})"
        pattern = f"{anchor}{re.escape(header)}(?:{re.escape(self.prefill)})?(.*?{re.escape(end[0])})"
        self._assistant_turn = re.compile(pattern, re.DOTALL)

    def _render(self, sample: Sample, open_turn: bool, images: Sequence[Image] = ()) -> str:
        """Applies the chat template to a dataset row's conversation, with any special tokens in its own text escaped.

        Raises `UserError` if the template would drop the sample's tools or tool calls.
        """
        if sample.tools and not self._shows_tools:
            raise UserError("the model's chat template has no place for tools; tools.dialect=openthinkimg needs none")
        if not self._shows_calls and any("tool_calls" in message.extras for message in sample.messages):
            raise UserError("the model's chat template would drop tool_calls; write the calls in the turn's text")
        messages = self._escape_special_tokens([self._for_template(message) for message in sample.messages])
        parts = (part for message in messages if isinstance(message["content"], list) for part in message["content"])
        videos = (image for image in images if isinstance(image, Video))
        for part, video in zip([part for part in parts if part["type"] == "video"], videos, strict=False):
            if video.text is not None:
                part.update(type="text", text=video.text)
        return self.tokenizer.render(messages, open_turn=open_turn, tools=self._escape_special_tokens(sample.tools))

    def _escape_special_tokens(self, value: Any) -> Any:
        """Escapes the special tokens in every string within `value`, so that they are later tokenised as ordinary text.

        Raises `UserError` if a string holds a surrogate or the escape character itself.
        """
        if isinstance(value, dict):
            return {self._escape_special_tokens(key): self._escape_special_tokens(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape_special_tokens(item) for item in value]
        if not isinstance(value, str):
            return value
        if invalid := _NOT_A_CHARACTER.search(value):
            raise UserError(f"the text holds U+{ord(invalid[0]):04X}, which is not a Unicode character")
        return self._control.sub(_escaped, value)

    def _pieces(self, text: str) -> Iterator[tuple[int, str]]:
        """Splits rendered text into special tokens and the text between them, and yields each with its offset."""
        offset = 0
        for piece in self._control.split(text):
            if piece:
                yield offset, piece
            offset += len(piece)

    def _encode(self, piece: str) -> list[int]:
        """Returns the token ids of one piece of rendered text: a special token, or the text between two of them."""
        if piece in self.tokenizer.special_token_ids:
            return [self.tokenizer.special_token_ids[piece]]
        known = {} if self._piece_cache is None else self._piece_cache
        if piece not in known:
            known[piece] = self.tokenizer.encode(piece.replace(_ESCAPE, ""), specials_as_text=_ESCAPE in piece)
        return known[piece]

    def _with_weights(self, text: str, images: Sequence[Image], turns: dict[tuple[int, int], float]) -> Trajectory:
        """Tokenises rendered text, with the loss on `turns`, which maps ranges of characters to their weights."""
        spans = sorted(turns)
        tokens = self._tokenize(text, images, spans)
        if all(weight == 1 for weight in turns.values()):
            return tokens
        lengths = [stop - start for start, stop in tokens.runs() if tokens.is_target[start]]
        weights = np.array([turns[span] for span in spans], np.float32)
        return replace(tokens, columns={TURN_WEIGHTS: np.repeat(weights, lengths)})

    def _tokenize(self, text: str, images: Sequence[Image], targets: list[tuple[int, int]]) -> Trajectory:
        """Tokenises rendered text, and expands each image or video placeholder to its full number of tokens.

        `targets` are the character ranges whose tokens carry loss. Raises `UserError` unless the text has one
        placeholder for each of `images`.
        """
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
        """Converts a `Message` to the dict that a chat template expects."""
        content: list[dict[str, str]] = []
        for part in filter(None, message.parts):
            if not isinstance(part, str):
                content.append({"type": "video" if isinstance(part, VideoRef) else "image"})
            elif content and content[-1]["type"] == "text":
                content[-1]["text"] += part  # join before escaping: two parts could spell a special token
            else:
                content.append({"type": "text", "text": part})
        if self._takes_strings and all(item["type"] == "text" for item in content):
            return {"role": message.role, "content": message.text, **message.extras}
        return {"role": message.role, "content": content or [{"type": "text", "text": ""}], **message.extras}


def _up_to(sample: Sample, index: int) -> Sample:
    """Returns a conversation without the messages after `index`. The first user turn stays, since templates need it."""
    return replace(sample, messages=sample.messages[: max(index, first_user_turn(sample.messages)) + 1])


def _escaped(token: re.Match) -> str:
    """Inserts a reserved character into a special token found in a message, so that it is tokenised as ordinary text.

    Grounding tokens, which mark object names and boxes, are left as they are.
    """
    return token[0] if token[0] in GROUNDING_TOKENS else token[0][0] + _ESCAPE + token[0][1:]


def _pieces_to_show(message: Message, is_first: bool) -> Iterator[tuple[str, str]]:
    """Yields the pieces of a message's text that the chat template should render, as (description, text) pairs.

    The description names the piece in a warning. Text is split at `<think>` tags and stripped, because templates change
    the white space around reasoning.
    """
    if reasoning := message.extras.get("reasoning_content", "").strip():
        yield "reasoning_content; to train it, put it in the content or use a Thinking model", reasoning
    kind = "a system message that is not the first turn" if message.role == "system" and not is_first else None
    for part in message.parts:
        if isinstance(part, str):
            *thoughts, said = _THINK_TAG.split(part)
            yield from (("the reasoning of earlier turns", text.strip()) for text in thoughts)
            yield kind or f"the text of a turn of role {message.role}", said.strip()


def printable(text: str) -> str:
    """Replaces the code points that the chat tokeniser (`ChatEncoder`) rejects, surrogates and U+FDD0, with U+FFFD.

    Use this for text that must be tokenised whatever it holds, such as a tool's output.
    """
    return _NOT_A_CHARACTER.sub("\ufffd", text)
