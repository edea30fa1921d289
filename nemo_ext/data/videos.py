"""Chooses a video's frames and sizes them. This is the only decoding: engine and trainer get its pixels."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL.Image import Image as Picture

from nemo_ext.config.data import Data, VideoSettings
from nemo_ext.core.trajectory import Video
from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.sample import VideoOptions, VideoRef
from nemo_ext.data.video_files import Clip, UnusableVideo, open_clip

USUAL_FPS, _LEAST_FRAMES = 2.0, 4


@dataclass(frozen=True)
class Frames:
    """Some frames of a clip, with their true times."""

    pixels: np.ndarray  # uint8 [frames, height, width, 3]
    milliseconds: tuple[int, ...]
    clip_milliseconds: int  # the whole clip's length

    @property
    def key(self) -> str:
        """The times are part of it, since they change ids or positions."""
        digest = hashlib.sha256(self.pixels.data)
        digest.update(repr((self.milliseconds, self.clip_milliseconds)).encode())
        return f"{'x'.join(map(str, self.pixels.shape[:3]))}:{digest.hexdigest()}"


@dataclass(frozen=True)
class ForVllm:
    """A video as vLLM takes it."""

    token_ids: list[int]  # in the place of its span, for vLLM to expand
    modality: str
    items: list[Any]


class VideoReader(ABC):
    """The checkpoint's way of showing a video, within the recipe's limits. Each family that takes video has one."""

    fps = USUAL_FPS  # unless the recipe says otherwise
    takes_own_sizes = False  # whether a video may ask for a size of its own

    def __init__(self, settings: Data) -> None:
        self._settings, self._most_tokens = settings.video, settings.video_tokens

    def read(self, finder: ImageFinder, video: VideoRef, tokens: int | None = None) -> Video:
        """Raises UnusableVideo for a damaged or a long one. `tokens` may lower the recipe's limit."""
        tokens = min(tokens or self._most_tokens, self._most_tokens)
        fps = self._settings.fps or self.fps
        with open_clip(finder, video, list_fps(video.options, fps)) as clip:
            most = self._settings.max_frames or max(self.frames_within(tokens), 1)
            chosen = chosen_frames(clip, video, self._settings, fps, most)
            pixels = self._resized(clip.pictures(chosen), len(chosen), video.options, tokens)
        milliseconds = tuple(round(1000 * clip.times[frame]) for frame in chosen)
        return self.as_it_is(Frames(pixels, milliseconds, round(1000 * clip.duration)))

    def describe(self) -> str:
        """For the plan."""
        most = self._settings.max_frames or self.frames_within(self._most_tokens)
        return (
            f"videos are sampled at {self._settings.fps or self.fps:g} frames a second, to at most {most} frames, "
            f"and a row's take up to {self._most_tokens:,} tokens (see data.video)"
        )

    @abstractmethod
    def frames_within(self, tokens: int) -> int:
        """The most that it shows by default, if the video may take so many tokens."""

    @abstractmethod
    def _resized(self, pictures: Iterable[Picture], count: int, own: VideoOptions, tokens: int) -> np.ndarray:
        """uint8 [count, height, width, 3]"""

    @abstractmethod
    def as_it_is(self, frames: Frames) -> Video:
        """For frames that have their final size."""

    @abstractmethod
    def for_vllm(self, video: Video) -> ForVllm:
        """vLLM must make the same ids of it."""

    @abstractmethod
    def vllm_arguments(self, image_options: dict[str, Any], images: int, videos: int) -> dict[str, Any]:
        """Those about media, for prompts with up to so many of each kind."""


def list_fps(own: VideoOptions, default: float) -> float:
    """How far apart the frames of a list are taken to be."""
    return own.sample_fps or own.fps or default


def chosen_frames(clip: Clip, video: VideoRef, settings: VideoSettings, fps: float, most: int) -> Sequence[int]:
    """The frame that is on show at each of some evenly spaced moments, from the first to the last."""
    own, times = video.options, clip.times
    start, end = own.video_start or 0.0, min(math.inf if own.video_end is None else own.video_end, clip.duration)
    if start >= end and (start or own.video_end is not None):
        raise UnusableVideo(f"asks for a part of the video {video.name} that is empty, or after its end")
    if end - start > settings.max_seconds:
        raise UnusableVideo(
            f"has {end - start:,.0f} seconds of the video {video.name}, and data.video.max_seconds is "
            f"{settings.max_seconds:g}"
        )
    slack = np.median(np.diff(times)) / 2 if len(times) > 1 else 0.0  # so at a steady rate it is the nearest frame
    first, last = np.searchsorted(times, [start + slack, end + slack / 2], "right") - 1
    if isinstance(video.location, tuple) and not (own.fps and own.sample_fps):
        wanted = last - first + 1
    else:
        wanted = max(math.floor(round((end - start) * (own.fps or fps), 3)), own.min_frames or _LEAST_FRAMES)
    count = max(min(own.nframes or wanted, own.max_frames or most, most, last - first + 1), 1)
    moments = np.linspace(max(times[first], start), max(times[last], start), count)
    return np.clip(np.searchsorted(times, moments + slack, "right") - 1, first, last).tolist()
