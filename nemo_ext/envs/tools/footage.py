"""A prompt's videos, as tools get them."""

from dataclasses import dataclass, replace
from typing import Self

from nemo_ext.data.image_files import ImageFinder
from nemo_ext.data.sample import VideoRef


@dataclass(frozen=True)
class Footage:
    """A video that has not been decoded. A tool that returns one shows it to the policy."""

    finder: ImageFinder
    video: VideoRef

    def span(self, start: float, end: float, frames: int = 8) -> Self:
        """Up to so many frames between two times, in seconds. It keeps within the part that the row shows."""
        own = self.video.options
        start, end = max(start, own.video_start or 0), min(end, own.video_end or end)
        options = replace(own, video_start=start, video_end=end, nframes=frames, max_frames=None)
        return replace(self, video=replace(self.video, options=options))
