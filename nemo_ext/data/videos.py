"""Samples frames from a video, and defines the interface by which a model family turns them into model input.

Videos are decoded only here. The inference engine and the trainer both receive the resulting pixels.
"""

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
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.data.sample import VideoOptions, VideoRef
from nemo_ext.data.video_files import Clip, UnusableVideo, open_clip

DEFAULT_FPS, _LEAST_FRAMES = 2.0, 4


@dataclass(frozen=True)
class Frames:
    """The frames sampled from one video, at their final size, with the time of each."""

    pixels: np.ndarray  # uint8 [frames, height, width, 3]
    milliseconds: tuple[int, ...]  # the time of each frame in the video
    clip_milliseconds: int  # the duration of the whole video

    @property
    def key(self) -> str:
        """A content hash of the frames, which identifies the video.

        The frame times are included, since they affect the token ids or the position ids.
        """
        digest = hashlib.sha256(self.pixels.data)
        digest.update(repr((self.milliseconds, self.clip_milliseconds)).encode())
        return f"{'x'.join(map(str, self.pixels.shape[:3]))}:{digest.hexdigest()}"


@dataclass(frozen=True)
class VllmVideoInput:
    """One video in the form that a vLLM prompt needs: placeholder token ids and multimodal data."""

    token_ids: list[int]  # replace the video's tokens in the prompt; vLLM expands them again
    modality: str  # "video", or "image" for a model of which vLLM takes only images
    items: list[Any]  # the multimodal data for that modality


class VideoReader(ABC):
    """The base class that turns a video file into a model's input: samples frames, resizes them and lays out tokens.

    Each model family that supports video has a subclass. The subclass follows the checkpoint's own video processor,
    within the limits of the recipe's `data.video` settings.
    """

    fps = DEFAULT_FPS  # frames sampled from each second, unless `data.video.fps` is set
    accepts_size_options = False  # whether a row's resizing options for a video are applied

    def __init__(self, settings: Data) -> None:
        self._settings, self._most_tokens = settings.video, settings.video_tokens

    def read(self, finder: MediaFinder, video: VideoRef, tokens: int | None = None) -> Video:
        """Decodes a video, samples and resizes its frames, and returns them as the model's input.

        `tokens` may lower the recipe's token budget for this video. Raises `UnusableVideo` if the video is damaged or
        too long.
        """
        tokens = min(tokens or self._most_tokens, self._most_tokens)
        fps = self._settings.fps or self.fps
        with open_clip(finder, video, list_fps(video.options, fps)) as clip:
            most = self._settings.max_frames or max(self.max_frames_for(tokens), 1)
            chosen = chosen_frames(clip, video, self._settings, fps, most)
            pixels = self._resized(clip.pictures(chosen), len(chosen), video.options, tokens)
        milliseconds = tuple(round(1000 * clip.times[frame]) for frame in chosen)
        return self.from_resized(Frames(pixels, milliseconds, round(1000 * clip.duration)))

    def describe(self) -> str:
        """Returns a summary of the frame rate, frame limit and token budget for videos, for `nemo-ext plan`."""
        most = self._settings.max_frames or self.max_frames_for(self._most_tokens)
        return (
            f"videos are sampled at {self._settings.fps or self.fps:g} frames a second, to at most {most} frames, "
            f"and a row's take up to {self._most_tokens:,} tokens (see data.video)"
        )

    @abstractmethod
    def max_frames_for(self, tokens: int) -> int:
        """Returns the most frames to sample from a video with a budget of `tokens` tokens.

        `data.video.max_frames` overrides this default.
        """

    @abstractmethod
    def _resized(self, pictures: Iterable[Picture], count: int, own: VideoOptions, tokens: int) -> np.ndarray:
        """Resizes `count` frames for a budget of `tokens` tokens, and stacks them as uint8 [count, height, width, 3].

        `own` holds the options that the row gives for this video.
        """

    @abstractmethod
    def from_resized(self, frames: Frames) -> Video:
        """Wraps frames that already have their final size in a `Video`, with the model's token layout."""

    @abstractmethod
    def for_vllm(self, video: Video) -> VllmVideoInput:
        """Converts a video to the placeholder ids and multimodal data of a vLLM prompt.

        vLLM must expand the placeholders to the same token ids that `video` has.
        """

    @abstractmethod
    def vllm_arguments(self, image_options: dict[str, Any], images: int, videos: int) -> dict[str, Any]:
        """Returns vLLM's multimodal engine arguments, for prompts with up to `images` images and `videos` videos.

        `image_options` are the processor options for images, from `ImageResizer.vllm_options`.
        """


def list_fps(own: VideoOptions, default: float) -> float:
    """Returns the frame rate to assume for a video that is given as a list of images.

    That is the `sample_fps` that the dataset row gives for the video, or else its `fps`, or else `default`.
    """
    return own.sample_fps or own.fps or default


def chosen_frames(clip: Clip, video: VideoRef, settings: VideoSettings, fps: float, most: int) -> Sequence[int]:
    """Chooses which frames of a video the model sees, and returns their indices in ascending order.

    The frames are those on screen at evenly spaced times, from the first frame to the last of the requested time range.
    There are about `fps` for each second and no more than `most`. The dataset row's options for the video can change
    the rate and the count, but not exceed `most`. Raises `UnusableVideo` if the range is empty or longer than
    `data.video.max_seconds`.
    """
    own, times = video.options, clip.times
    start, end = own.video_start or 0.0, min(math.inf if own.video_end is None else own.video_end, clip.duration)
    if start >= end and (start or own.video_end is not None):
        raise UnusableVideo(f"asks for a part of the video {video.name} that is empty, or after its end")
    if end - start > settings.max_seconds:
        raise UnusableVideo(
            f"has {end - start:,.0f} seconds of the video {video.name}, and data.video.max_seconds is "
            f"{settings.max_seconds:g}"
        )
    slack = np.median(np.diff(times)) / 2 if len(times) > 1 else 0.0  # half a frame, to round to the nearest frame
    first, last = np.searchsorted(times, [start + slack, end + slack / 2], "right") - 1
    if clip.is_sampled and not (own.fps and own.sample_fps):
        wanted = last - first + 1
    else:
        wanted = max(math.floor(round((end - start) * (own.fps or fps), 3)), own.min_frames or _LEAST_FRAMES)
    count = max(min(own.nframes or wanted, own.max_frames or most, most, last - first + 1), 1)
    moments = np.linspace(max(times[first], start), max(times[last], start), count)
    return np.clip(np.searchsorted(times, moments + slack, "right") - 1, first, last).tolist()
