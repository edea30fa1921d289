"""Finds the columns of a dataset row that hold its images and videos, and inserts those into its messages."""

import re
from typing import Any

from nemo_ext.config.data import Columns
from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import IMAGES, VIDEOS, Fields, column_key
from nemo_ext.data.media_placement import (
    IMAGE_SUFFIX,
    IMAGE_TAG,
    VIDEO_TAG,
    count_places,
    numbered_tags,
    place_media,
    place_numbered_images,
)
from nemo_ext.data.sample import ImageRef, Message, VideoRef
from nemo_ext.data.turns import TurnReader

_VIDEO_SUFFIX = r"\.(?:mp4|m4v|mov|mkv|webm|avi|mpe?g|flv|wmv|ogv)"
_IMAGE_NAME = re.compile(rf"^data:image/|^\S{{1,4096}}{IMAGE_SUFFIX}$", re.IGNORECASE)
_VIDEO_NAME = re.compile(rf"^data:video/|^\S{{1,4096}}{_VIDEO_SUFFIX}$", re.IGNORECASE)
_VIDEO_FILE = re.compile(rf"^data:video/|{_VIDEO_SUFFIX}$", re.IGNORECASE)
_FRAME_FILE = re.compile(rf"^data:image/|{IMAGE_SUFFIX}$(?<!gif)", re.IGNORECASE)
_MAY_BE_ANIMATED = re.compile(r"^data:image/(?:gif|webp)|\.(?:gif|webp)$", re.IGNORECASE)
_KIND_COLUMN, _FILE_COLUMN = "data_type", "path"  # Video-R1's rows say "image" or "video", and name the file


class MediaColumns:
    """The images and videos that the columns of one dataset row list, apart from those within its messages.

    Raises `UserError` if an entry is malformed. Warnings go to those of `reader`.
    """

    def __init__(self, fields: Fields, columns: Columns, reader: TurnReader, messages: list[Message]) -> None:
        self._fields, self._reader, self._messages = fields, reader, messages
        self._numbers: list[int] = []  # those of columns such as image_1, if the images are from such columns
        images, videos = self._entries(columns)
        self.images = [reader.image(entry) for entry in images]
        self.videos = read_videos(videos, reader, count_places(messages, VideoRef))
        # Some datasets list in a column what their messages hold as well.
        inline = [each for message in messages for each in message.media]
        for listed, kind in ((self.images, ImageRef), (self.videos, VideoRef)):
            if [each.location for each in listed] == [each.location for each in inline if isinstance(each, kind)]:
                listed.clear()
        self._require_something_for_the_tags(inline)

    def placed(self, choices: dict[str, str]) -> tuple[list[Message], dict[str, ImageRef]]:
        """Returns the row's messages with its images and videos in them, and the images that its `choices` show."""
        messages, in_choices = self._messages, numbered_tags(choices.values())
        tags = numbered_tags(message.text for message in messages if message.role in ("user", "tool")) | in_choices
        if not (tags and self.images) or count_places(messages, ImageRef):
            return place_media(messages, self.images, self.videos), {}
        first = 0 if 0 in tags.values() else 1
        images = dict(zip(self._numbers or range(first, first + len(self.images)), self.images, strict=True))
        if missing := [tag for tag, number in tags.items() if number not in images]:
            if self._numbers:
                raise UserError(f"the text has {missing[0]}, but the row has no such image")
            self._reader.warnings.append("numbered <image> tags stay text, since the row has no image for one of them")
            return place_media(messages, self.images, self.videos), {}
        messages = place_numbered_images(messages, images, tags)
        return place_media(messages, [], self.videos), {tag: images[number] for tag, number in in_choices.items()}

    def _entries(self, columns: Columns) -> tuple[list[Any], list[Any]]:
        """Returns the row's entries for images and those for videos, whichever of the columns they are in."""
        fields = self._fields
        image_key = fields.first_key(*([columns.images] if columns.images else IMAGES))
        video_key = fields.first_key(*([columns.videos] if columns.videos else VIDEOS))
        if (stated := str(fields.peek(_KIND_COLUMN)).lower()) in ("image", "video"):
            keys = {column_key(key) for key in (image_key, video_key) if key} or {_FILE_COLUMN}
            if len(keys) == 1 and keys.isdisjoint((*IMAGES, *VIDEOS)) and (entries := as_entries(fields.first(*keys))):
                fields.take(_KIND_COLUMN)
                return (entries, []) if stated == "image" else ([], entries)
        if image_key and video_key and column_key(image_key) == column_key(video_key):
            video_key = None
        images = as_entries(fields.take(image_key)) if image_key else []
        videos = as_entries(fields.take(video_key)) if video_key else []
        if not (images or columns.images):
            numbered = self._numbered("image")
            self._numbers, images = list(numbered), list(numbered.values())
        if not (videos or columns.videos):
            videos = list(self._numbered("video").values())
        # A column with a name of its own may hold both kinds. Several pictures in it are still the frames of a video.
        is_mixed = video_key and column_key(video_key) not in VIDEOS and not self._numbers
        if is_mixed and (len(videos) == 1 or any(_matches(_VIDEO_FILE, entry) for entry in videos)):
            images, videos = images + list(filter(_is_still, videos)), [each for each in videos if not _is_still(each)]
        if self._numbers:
            return images, videos
        misplaced = [entry for entry in images if _matches(_VIDEO_FILE, entry)]
        return [entry for entry in images if entry not in misplaced], videos + misplaced

    def _numbered(self, kind: str) -> dict[int, Any]:
        """Reads columns such as `image_1` and `image_2`, and returns their entries by number, in ascending order."""
        names = (re.fullmatch(rf"{kind}_?(\d{{1,3}})", column_key(name)) for name in self._fields.unread())
        keys = sorted((int(name[1]), name[0]) for name in names if name)
        return {number: self._fields.take(key) for number, key in keys}

    def _require_something_for_the_tags(self, inline: list[ImageRef | VideoRef]) -> None:
        """Raises `UserError` if the text marks a place for media that is in a column which is not read."""
        tags = [tag for tag in (IMAGE_TAG, VIDEO_TAG) if any(tag in message.text for message in self._messages)]
        has = {type(each) for each in (*self.images, *self.videos, *inline)}
        lacks_images = IMAGE_TAG in tags and ImageRef not in has and (VIDEO_TAG in tags or not has)
        lacks_videos = VideoRef not in has and (VIDEO_TAG in tags or not has)
        for name, value in self._fields.unread().items() if tags else ():
            if (lacks_images and _looks_like_an_image(value)) or (lacks_videos and _looks_like_a_video(value)):
                raise UserError(str(unread_media(name, value)))
        stands_for_images = IMAGE_TAG not in tags and 0 < len(self.images) == count_places(self._messages, VideoRef)
        if VIDEO_TAG in tags and VideoRef not in has and not stands_for_images:
            self._reader.warnings.append(f"{VIDEO_TAG} stays text, since the row has no video")


def as_entries(value: Any) -> list[Any]:
    """Returns the entries of a column that holds one image or video, a list of them, or nothing."""
    return [entry for entry in (value if isinstance(value, list) else [value]) if entry is not None]


def read_videos(entries: list[Any], reader: TurnReader, places: int) -> list[VideoRef]:
    """Parses the entries of a video column, for a text that has this many `places` for videos.

    A list of images is the frames of one video, unless each may be an animation and has a place of its own.
    """
    are_animations = places == len(entries) and all(_matches(_MAY_BE_ANIMATED, entry) for entry in entries)
    if entries and not are_animations and all(_matches(_FRAME_FILE, entry) for entry in entries):
        entries = [entries]
    videos = [reader.video(entry) for entry in entries]
    if any(video.location is None for video in videos):
        raise UserError("a video's object names no file; give it under video")
    return videos


def unread_media(column: str, value: Any) -> str | None:
    """Returns the message for an unread column that seems to hold images or videos, or None for any other column."""
    kind = "videos" if _looks_like_a_video(value) else "images" if _looks_like_an_image(value) else None
    name = f"{column:.60}"
    return kind and f"the column {name} seems to hold {kind}, but is not read; set data.columns.{kind}={name}"


def _matches(pattern: re.Pattern[str], entry: Any) -> bool:
    """Whether a media entry has a file name or a data URI in which `pattern` is found."""
    name = entry.get("path") if isinstance(entry, dict) else entry
    return isinstance(name, str) and bool(pattern.search(name))


def _is_still(entry: Any) -> bool:
    return _matches(_FRAME_FILE, entry) and not _matches(_MAY_BE_ANIMATED, entry)


def _looks_like_an_image(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return bool(_IMAGE_NAME.search(value)) if isinstance(value, str) else isinstance(value, dict) and "bytes" in value


def _looks_like_a_video(value: Any) -> bool:
    value = value[0] if isinstance(value, list) and value else value
    return isinstance(value, str) and bool(_VIDEO_NAME.search(value))
