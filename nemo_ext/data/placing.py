"""Puts a row's images in their places among its turns."""

import re
from collections.abc import Callable
from dataclasses import replace

from nemo_ext.data.sample import ImageRef, Message, Part, first_user_turn
from nemo_ext.errors import UserError

IMAGE_TAG = "<image>"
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


def place_images(messages: list[Message], images: list[ImageRef]) -> list[Message]:
    """Gives the image column to the empty image parts, or else the tags, or else the first user turn."""
    if images and not _count_slots(messages):
        messages = _split_texts(messages, _split_at_tags)
    if images and not _count_slots(messages):
        first = first_user_turn(messages)
        slots = (ImageRef(None),) * len(images)
        messages[first] = replace(messages[first], parts=slots + messages[first].parts)
    if (count := _count_slots(messages)) != len(images):
        raise UserError(f"the text has {count} {IMAGE_TAG} places, but the row lists {len(images)} images")
    remaining = iter(images)

    def filled(part: Part) -> Part:
        if isinstance(part, str) or part.location is not None:
            return part
        image = next(remaining)
        return replace(image, size=part.size or image.size)

    return [replace(message, parts=tuple(map(filled, message.parts))) for message in messages]


def _count_slots(messages: list[Message]) -> int:
    return sum(isinstance(part, ImageRef) and part.location is None for message in messages for part in message.parts)


def _split_at_tags(text: str) -> list[Part]:
    first, *others = text.split(IMAGE_TAG)
    parts: list[Part] = [first]
    for other in others:
        parts += [ImageRef(None), other]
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
