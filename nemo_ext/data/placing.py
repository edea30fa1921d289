"""Puts a row's images and videos in their places among its turns."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import ImageRef, Message, Part, VideoRef, first_user_turn

IMAGE_TAG, VIDEO_TAG = "<image>", "<video>"
IMAGE_SUFFIX = r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)"
# Any other <img> is text about HTML.
_IMG_TAG = re.compile(
    rf"<img>\s*+((?:data:image/|https?://|iVBORw0K|/9j/)[^<>]++|[^<>\n]{{1,4096}}?{IMAGE_SUFFIX})\s*</img>",
    re.IGNORECASE,
)


def with_tagged_images(messages: list[Message]) -> list[Message]:
    """Reads `<img>path</img>`."""
    if not any("<img>" in message.text for message in messages):
        return messages

    def split(text: str) -> list[Part]:
        pieces = _IMG_TAG.split(text)
        return [ImageRef(piece.strip()) if index % 2 else piece for index, piece in enumerate(pieces)]

    return _split_texts(messages, split)


def place_media(messages: list[Message], images: list[ImageRef], videos: list[VideoRef]) -> list[Message]:
    """Gives each column to the empty parts of its kind, or else to the tags, or else to the first user turn."""
    messages = _placed(messages, videos, VideoRef(None), VIDEO_TAG)
    return _placed(messages, images, ImageRef(None), IMAGE_TAG)


def _placed(messages: list[Message], column: Sequence[Any], slot: ImageRef | VideoRef, tag: str) -> list[Message]:
    def is_slot(part: Part) -> bool:
        return isinstance(part, type(slot)) and part.location is None

    def count_slots() -> int:
        return sum(is_slot(part) for message in messages for part in message.parts)

    if column and not count_slots():
        messages = _split_texts(messages, partial(_split_at_tags, tag, slot))
    if column and not count_slots():
        first = first_user_turn(messages)
        messages[first] = replace(messages[first], parts=(slot,) * len(column) + messages[first].parts)
    if (count := count_slots()) != len(column):
        raise UserError(f"the text has {count} {tag} places, but the row lists {len(column)} {tag[1:-1]}s")
    remaining = iter(column)

    def filled(part: Part) -> Part:
        if isinstance(part, str) or not is_slot(part):
            return part
        given = next(remaining)
        if isinstance(part, VideoRef):
            return replace(given, options=part.options.over(given.options))
        return replace(given, size=part.size or given.size)

    return [replace(message, parts=tuple(map(filled, message.parts))) for message in messages]


def _split_at_tags(tag: str, slot: Part, text: str) -> list[Part]:
    first, *others = text.split(tag)
    parts: list[Part] = [first]
    for other in others:
        parts += [slot, other]
    return parts


def _split_texts(messages: list[Message], split: Callable[[str], list[Part]]) -> list[Message]:
    """Only in user and tool turns, since no other can show an image."""
    changed = []
    for message in messages:
        if message.role in ("user", "tool"):
            parts: list[Part] = []
            for part in message.parts:
                parts += split(part) if isinstance(part, str) else [part]
            message = replace(message, parts=tuple(filter(None, parts)))
        changed.append(message)
    return changed
