"""Inserts a row's images and videos into its messages, at the positions that tags such as `<image>` mark."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import (
    NUMBERED_IMAGE,
    ImageRef,
    Message,
    Part,
    VideoRef,
    first_user_turn,
    split_texts,
    with_numbered_images,
)

IMAGE_TAG, VIDEO_TAG = "<image>", "<video>"
_TAGS = {ImageRef: IMAGE_TAG, VideoRef: VIDEO_TAG}
_RUN_OF_IMAGE_TAGS = rf"{IMAGE_TAG}(?:\s*+{IMAGE_TAG})*+"
IMAGE_SUFFIX = r"\.(?:png|jpe?g|webp|gif|bmp|tiff?)"
# Matches an <img> tag around an image's path, URL or base64 data. Any other <img> is taken to be HTML, and stays text.
_IMG_TAG = re.compile(
    rf"<img>\s*+((?:data:image/|https?://|iVBORw0K|/9j/)[^<>]++|[^<>\n]{{1,4096}}?{IMAGE_SUFFIX})\s*</img>",
    re.IGNORECASE,
)


def with_tagged_images(messages: list[Message]) -> list[Message]:
    """Returns the messages with each `<img>path</img>` tag in a user or tool turn replaced by an image reference."""
    if not any("<img>" in message.text for message in messages):
        return messages

    def split(text: str) -> list[Part]:
        pieces = _IMG_TAG.split(text)
        return [ImageRef(piece.strip()) if index % 2 else piece for index, piece in enumerate(pieces)]

    return split_texts(messages, split)


def place_media(messages: list[Message], images: list[ImageRef], videos: list[VideoRef]) -> list[Message]:
    """Returns the messages with the entries of the row's image and video columns inserted, in order.

    The entries fill the content parts of their type that have no location. If there are none, they replace the
    `<image>` or `<video>` tags. If there are no tags either, they go at the start of the first user turn. Raises
    `UserError` if the number of placeholders differs from the number of entries.

    A row with only one of the two kinds may mark them with the other's tag, as LLaVA's rows mark a video with
    `<image>`, or with one `<image>` for each frame.
    """
    if videos and not images and not count_places(messages, VideoRef):
        tags = re.compile(IMAGE_TAG if count_places(messages, ImageRef) == len(videos) else _RUN_OF_IMAGE_TAGS)
        messages = split_texts(messages, lambda text: [tags.sub(VIDEO_TAG, text)])
    elif not videos and not count_places(messages, ImageRef) and 0 < len(images) == count_places(messages, VideoRef):
        messages = split_texts(messages, lambda text: [text.replace(VIDEO_TAG, IMAGE_TAG)])
    messages = _placed(messages, videos, VideoRef(None), VIDEO_TAG)
    return _placed(messages, images, ImageRef(None), IMAGE_TAG)


def count_places(messages: Sequence[Message], kind: type[ImageRef | VideoRef]) -> int:
    """Counts the places for images, or for videos: the parts without a location or, if there are none, the tags."""
    slots = sum(isinstance(part, kind) and part.location is None for message in messages for part in message.parts)
    return slots or sum(message.text.count(_TAGS[kind]) for message in messages if message.role in ("user", "tool"))


def numbered_tags(texts: Iterable[str]) -> dict[str, int]:
    """Returns the number in each tag such as `<image 1>` that the texts have, by the tag."""
    return {tag: int(re.sub(r"\D", "", tag)) for text in texts for tag in NUMBERED_IMAGE.findall(text)}


def place_numbered_images(messages: list[Message], images: dict[int, ImageRef], tags: dict[str, int]) -> list[Message]:
    """Returns the messages with an image in place of each of the `tags`, which `numbered_tags` found in the row.

    An image that no tag names goes at the start of the first user turn.
    """
    messages = with_numbered_images(messages, {tag: images[number] for tag, number in tags.items()})
    unnamed = [image for number, image in images.items() if number not in tags.values()]
    first = first_user_turn(messages)
    messages[first] = replace(messages[first], parts=(*unnamed, *messages[first].parts))
    return messages


def replace_media(messages: list[Message], kind: type[ImageRef | VideoRef], column: Sequence[Any]) -> list[Message]:
    """Returns the messages with the entries of `column` in place of their images, or their videos, and of such tags.

    Raises `UserError` if the number of places differs from the number of entries.
    """
    emptied = [
        replace(message, parts=tuple(kind(None) if isinstance(part, kind) else part for part in message.parts))
        for message in split_texts(messages, partial(_split_at_tags, _TAGS[kind], kind(None)))
    ]
    return _placed(emptied, column, kind(None), _TAGS[kind])


def _placed(messages: list[Message], column: Sequence[Any], slot: ImageRef | VideoRef, tag: str) -> list[Message]:
    """Inserts a dataset row's images, or its videos, into its messages, at the places that `tag` or a `slot` marks.

    `slot` is an image or video reference without a location. See `place_media` for the rules.
    """

    def is_slot(part: Part) -> bool:
        return isinstance(part, type(slot)) and part.location is None

    def count_slots() -> int:
        return sum(is_slot(part) for message in messages for part in message.parts)

    if column and not count_slots():
        messages = split_texts(messages, partial(_split_at_tags, tag, slot))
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
    """Splits `text` at each `tag`, such as `<image>`, and puts `slot`, an empty media reference, in the tag's place."""
    first, *others = text.split(tag)
    parts: list[Part] = [first]
    for other in others:
        parts += [slot, other]
    return parts
