"""Loads the images and videos of a dataset row, and resizes them for the model."""

from functools import cached_property

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Image
from nemo_ext.data.chat import ChatEncoder
from nemo_ext.data.image_files import IS_ANIMATED, MediaFinder
from nemo_ext.data.images import ImageResizer
from nemo_ext.data.sample import ImageRef, Sample, VideoRef
from nemo_ext.data.videos import VideoReader


class MediaReaders:
    """Holds a model's image resizer and video reader, each created on first use with the recipe's data settings."""

    def __init__(self, chat: ChatEncoder, settings: Data) -> None:
        self._chat, self.settings = chat, settings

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
        self._done: dict[ImageRef | VideoRef, Image] = {}
        self._original_sizes: dict[ImageRef, tuple[int, int]] = {}
        self.warnings: list[str] = []  # about the files that have been decoded so far

    def resized(self, ref: ImageRef | VideoRef) -> Image:
        """Returns the image or video that `ref` refers to, decoded and resized for the model."""
        if ref in self._done:
            return self._done[ref]
        if isinstance(ref, VideoRef):
            self._done[ref] = self._readers.videos.read(self._finder, ref, self._video_tokens)
        else:
            picture = self._finder.open(ref.location or "")
            if picture.info[IS_ANIMATED]:
                self.warnings.append("an image is an animation, and only its first frame is read; list it as a video")
            self._original_sizes[ref], self._done[ref] = picture.size, self._readers.images(picture, ref.size)
        return self._done[ref]

    def sizes(self, ref: ImageRef) -> tuple[tuple[int, int], tuple[int, int]]:
        """Returns an image's (width, height) before resizing, and its (width, height) after."""
        height, width, _ = self.resized(ref).pixels.shape
        return self._original_sizes[ref], (width, height)
