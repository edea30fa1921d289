"""Loads the images and videos of a dataset row, and resizes them for the model."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.stored import Stored
from nemo_ext.core.trajectory import Image
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.image_files import IS_ANIMATED, MediaFinder
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.sample import ImageRef, Sample, VideoRef
from nemo_ext.data.videos import VideoReader

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DecodedMedia:
    """An image or a video that has been resized for the model, with some facts about its file.

    It implements `HasBulk`, and its bulk is the pixels.
    """

    image: Image
    original_size: tuple[int, int] = (0, 0)  # a still image's width and height before resizing
    is_animated: bool = False  # whether a still image is the first frame of an animation

    def split(self, parts: int) -> tuple[Self, list[Any]]:
        """Takes the pixels out, as the one part."""
        return replace(self, image=replace(self.image, content=np.empty(0))), [self.image.content]

    def referring_to(self, bulk: Sequence[Stored[Any]]) -> Self:
        """Gives the image a reference to the pixels that `split` took."""
        return replace(self, image=replace(self.image, content=bulk[0]))


type Decode = Callable[[MediaFinder, ImageRef | VideoRef, int], DecodedMedia]  # as `MediaReaders.decode_here`


class MediaReaders:
    """Holds a model's image resizer and video reader, each created on first use with the recipe's data settings."""

    def __init__(self, chat: ChatEncoder, settings: Data) -> None:
        self._chat, self.settings = chat, settings
        self.decode_elsewhere: Decode | None = None  # see `Dataset.decoding_with`
        self._has_warned = False

    @cached_property
    def images(self) -> ImageResizer:
        """The model's image resizer. Raises `UserError` if the model takes no images."""
        if (resizer := self._chat.resizer(self.settings)) is None:
            raise UserError(f"the row has images, but {self._chat.why_no_images}")
        return resizer

    @cached_property
    def videos(self) -> VideoReader:
        """The model's video reader. Raises `UserError` if the model takes no video."""
        if (reader := self._chat.video_reader(self.settings)) is None:
            reason = "this model's family takes none" if self._chat.resizer(self.settings) else self._chat.why_no_images
            raise UserError(f"the row has a video, but {reason}; see docs/models.md")
        return reader

    def decode(self, finder: MediaFinder, ref: ImageRef | VideoRef, video_tokens: int) -> DecodedMedia:
        """Decodes and resizes an image or a video: in a worker process if there are any, and otherwise in this one."""
        if (elsewhere := self.decode_elsewhere) is None:
            return self.decode_here(finder, ref, video_tokens)
        try:
            return elsewhere(finder, ref, video_tokens)
        except UserError as error:
            reason = str(error)
        # A row is at fault only if it fails here too. The worker's node may lack the file, or a route to the URL.
        decoded = self.decode_here(finder, ref, video_tokens)
        if not self._has_warned:
            self._has_warned = True
            log.warning("The main process decodes what a media worker cannot read, which is slower: %s", reason)
        return decoded

    def decode_here(self, finder: MediaFinder, ref: ImageRef | VideoRef, video_tokens: int) -> DecodedMedia:
        """Decodes and resizes an image, or a video to at most `video_tokens` tokens, in this process."""
        if isinstance(ref, VideoRef):
            return DecodedMedia(self.videos.read(finder, ref, video_tokens))
        picture = finder.open(ref.location or "")
        return DecodedMedia(self.images(picture, ref.size), picture.size, picture.info[IS_ANIMATED])

    def warnings(self, sample: Sample) -> list[str]:
        """Returns warnings if the sample's images or videos have their own size options, which the model ignores.

        Raises `UserError` if the sample has images or videos and the model does not take that kind of input.
        """
        warnings = []
        if sample.images and not self.images.accepts_size_options and any(ref.size for ref in sample.image_refs):
            warnings.append("an image asks for a size of its own, which this model's family cannot give it")
        asks_for_a_size = any(video.options.asks_for_a_size for video in sample.videos)
        if sample.videos and not self.videos.accepts_size_options and asks_for_a_size:
            warnings.append("a video asks for a size of its own, which this model's family cannot give it")
        return warnings


class RowMedia:
    """Loads and caches the images and videos of one dataset row. Each is decoded and resized once, on first use."""

    def __init__(self, finder: MediaFinder, readers: MediaReaders, videos: int = 1) -> None:
        """`videos` is the number of videos in the row. They share the row's token budget for video equally."""
        self._finder, self._readers = finder, readers
        self._video_tokens = max(readers.settings.video_tokens // max(videos, 1), 1)
        self._done: dict[ImageRef | VideoRef, DecodedMedia] = {}
        self.warnings: list[str] = []  # about the files that have been decoded so far

    def resized(self, ref: ImageRef | VideoRef) -> Image:
        """Returns the image or video that `ref` refers to, decoded and resized for the model."""
        if ref not in self._done:
            self._done[ref] = self._readers.decode(self._finder, ref, self._video_tokens)
            if self._done[ref].is_animated:
                self.warnings.append("an image is an animation, and only its first frame is read; list it as a video")
        return self._done[ref].image

    def sizes(self, ref: ImageRef) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns an image's (width, height) before resizing, and its (width, height) after."""
        height, width, _ = self.resized(ref).pixels.shape
        return self._done[ref].original_size, (width, height)
