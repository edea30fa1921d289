"""The type in which tools receive and return videos: a reference to one of the prompt's videos, or to a part of it."""

from dataclasses import dataclass, replace
from typing import Self

from nemo_ext.data.image_files import MediaFinder
from nemo_ext.data.sample import VideoRef


@dataclass(frozen=True)
class Footage:
    """A reference to a video that has not been decoded. A tool returns one to show that video to the policy."""

    finder: MediaFinder
    video: VideoRef

    def span(self, start: float, end: float, frames: int = 8) -> Self:
        """Returns the clip from `start` to `end`, in seconds, to be sampled at up to `frames` frames.

        The times are clamped to the part of the video that the dataset row shows.
        """
        own = self.video.options
        start, end = max(start, own.video_start or 0), min(end, own.video_end or end)
        options = replace(own, video_start=start, video_end=end, nframes=frames, max_frames=None)
        return replace(self, video=replace(self.video, options=options))
