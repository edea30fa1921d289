"""Parses one video entry of a dataset row into a `VideoRef`.

The keys are those of qwen-vl-utils and of the training frameworks that follow it.
"""

import dataclasses
import math
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.data.columns import Fields
from nemo_ext.data.sample import VideoOptions, VideoRef

VIDEO_KEYS = ("bytes", "video_url", "video", "url", "path", "frames", "value")
_FRAME_KEYS = ("bytes", "image_url", "image", "url", "path")
_MAY_BE_ZERO = ("video_start",)
_FRACTIONAL = ("fps", "sample_fps", "video_start", "video_end")


def video_ref(value: Any) -> tuple[VideoRef, list[str]]:
    """Parses a row's video entry: a path, a list of frames, or an object with a location and options.

    Returns the reference, and the object's keys that were not read. Raises `UserError` if the entry is malformed.
    """
    if not isinstance(value, dict):
        return VideoRef(_location(value)), []
    fields = Fields(value)
    given, options = fields.first(*VIDEO_KEYS), _options(fields)
    inner, unread = (VideoRef(None), []) if given is None else video_ref(given)
    unread += fields.unread((*VIDEO_KEYS, "type", "detail", "index", "mime_type"))
    return VideoRef(inner.location, options.over(inner.options)), unread


def _location(value: Any) -> str | bytes | tuple[str | bytes, ...]:
    if isinstance(value, list) and value:
        return tuple(_file(Fields(each).first(*_FRAME_KEYS) if isinstance(each, dict) else each) for each in value)
    return _file(value)


def _file(value: Any) -> str | bytes:
    if not isinstance(value, str | bytes) or not value:
        raise UserError(f"a video must be a path, bytes, a data URI or a list of frames, not {value!r:.60}")
    return value


def _options(fields: Fields) -> VideoOptions:
    """Reads and validates the frame sampling and resizing options in a row's video object."""
    given: dict[str, Any] = {}
    for key in (each.name for each in dataclasses.fields(VideoOptions)):
        if (value := fields.first(key)) is None:
            continue
        is_number = isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 2**40
        if not is_number or value < 0 or (value == 0 and key not in _MAY_BE_ZERO):
            raise UserError(f"a video's {key} must be a positive number, not {value!r:.40}")
        given[key] = float(value) if key in _FRACTIONAL else math.ceil(value)
    if given.get("video_start", 0) >= given.get("video_end", math.inf):
        raise UserError("a video's video_start must be before its video_end")
    return VideoOptions(**given)
