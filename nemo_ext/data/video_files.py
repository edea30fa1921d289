"""Opens the videos that dataset rows refer to, and decodes selected frames.

A video is a file, read with PyAV; an animated image, read with Pillow; or a list or a folder of images. A file's frame
times come from its packets' timestamps, not from its stated frame rate.
"""

import io
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageOps
from PIL.Image import Image as Picture

from nemo_ext.core.errors import UserError
from nemo_ext.data.image_files import ANIMATED_FORMATS, IS_ANIMATED, MediaFinder, as_rgb, decode_image
from nemo_ext.data.limits import MAX_DECODED_PIXELS, MAX_FRAME_PIXELS, MAX_FRAMES_IN_A_FILE
from nemo_ext.data.media_placement import IMAGE_SUFFIX
from nemo_ext.data.sample import VideoRef

# Only self-contained formats are allowed. A playlist or the like would make FFmpeg open other files or URLs.
_FORMATS = "mov,matroska,avi,gif,mpegts,mpeg,flv,ogg,asf"
_NO_OTHER_FILES = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_FRAME_IN_A_FOLDER = re.compile(rf"[^.].*{IMAGE_SUFFIX}", re.IGNORECASE)
_UNSTATED_MILLISECONDS = 100  # how long browsers show a frame of an animation that gives it no duration


class UnusableVideo(UserError):
    """Raised for a video that is damaged or too long. The row that has it is left out of training.

    The message is worded to follow the row's name, as in "has the video a.mp4, which ...".
    """


class Clip(ABC):
    """An open video, which gives the time of every frame and decodes frames on request."""

    times: np.ndarray  # the time of each frame, in seconds after the first
    duration: float  # in seconds
    is_sampled = False  # whether the frames are separate images, which someone has chosen from a video already

    @abstractmethod
    def pictures(self, frames: Sequence[int]) -> Iterator[Picture]:
        """Decodes the frames with the given indices, which must be in ascending order, and yields them as images.

        The images are as a player shows them. Only one is held in memory at a time.
        """


@contextmanager
def open_clip(finder: MediaFinder, video: VideoRef, list_fps: float) -> Iterator[Clip]:
    """Opens a video file, or a list or folder of frames, as a `Clip`, for the duration of a `with` block.

    `list_fps` is the frame rate to assume for a list of frames. Raises `UserError` if the file is missing, and
    `UnusableVideo` if it cannot be decoded.
    """
    import av

    video = with_listed_frames(finder, video)
    is_a_list = isinstance(video.location, tuple)
    if len(video.files) > 1:
        yield _FrameList(finder, video, list_fps)
        return
    source = finder.fetch(video.files[0], "frame" if is_a_list else "video")
    picture = _opened_picture(source)
    with picture or nullcontext():
        if picture and getattr(picture, "is_animated", False):
            yield _Animation(picture, video.name)
            return
    if is_a_list or picture:
        yield _FrameList(finder, video, list_fps)
        return
    try:
        with ExitStack() as stack:

            def opened() -> Any:
                file = stack.enter_context(source.open("rb") if isinstance(source, Path) else io.BytesIO(source))
                options = _NO_OTHER_FILES | {"max_pixels": str(MAX_FRAME_PIXELS)}
                return stack.enter_context(av.open(file, "r", options=options))

            yield _File(opened, video.name)
    except (av.FFmpegError, OSError) as error:
        raise UnusableVideo(f"has the video {video.name}, which cannot be decoded: {error.strerror}") from None


def with_listed_frames(finder: MediaFinder, video: VideoRef) -> VideoRef:
    """Returns a video that is a folder as the list of the images in it, and any other video unchanged.

    The images are ordered by the numbers in their names, so 2.jpg comes before 10.jpg. Raises `UserError` if there are
    none.
    """
    folder = finder.find(video.location, "video") if isinstance(video.location, str) else None
    if not (isinstance(folder, Path) and folder.is_dir()):
        return video

    def in_natural_order(path: Path) -> tuple[list[str | int], str]:
        pieces = re.split(r"(\d+)", path.stem)
        return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)], path.name

    frames = [path for path in folder.iterdir() if _FRAME_IN_A_FOLDER.fullmatch(path.name)]
    if not frames:
        raise UserError(f"the video {video.name} is a folder with no images in it")
    return replace(video, location=tuple(str(path.absolute()) for path in sorted(frames, key=in_natural_order)))


def _opened_picture(source: Path | bytes) -> Picture | None:
    """Opens a file in an image format that may be animated, and that FFmpeg is not used for. None for other files."""
    formats = [name for name in ANIMATED_FORMATS if name != "GIF"]
    try:
        return PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source, formats=formats)
    except (OSError, PIL.Image.DecompressionBombError):
        return None  # the reader that comes next says what is wrong


class _Animation(Clip):
    """An animated WebP, PNG or AVIF image, in which each frame has a duration of its own."""

    def __init__(self, file: Picture, name: str) -> None:
        self._file, self._name = file, name
        count, pixels = getattr(file, "n_frames", 1), file.width * file.height
        if pixels > MAX_FRAME_PIXELS or count > MAX_FRAMES_IN_A_FILE or count * pixels > MAX_DECODED_PIXELS:
            raise UnusableVideo(f"has the video {name}, whose {count:,} frames of {pixels:,} pixels are too many")
        # Pillow knows a frame's duration only once it has decoded the frame.
        lengths = [self._loaded(frame).info.get("duration") or _UNSTATED_MILLISECONDS for frame in range(count)]
        ends = np.cumsum([0, *lengths]) / 1000
        self.times, self.duration = ends[:-1], float(ends[-1])

    def pictures(self, frames: Sequence[int]) -> Iterator[Picture]:
        for frame in frames:
            yield as_rgb(PIL.ImageOps.exif_transpose(self._loaded(frame)))

    def _loaded(self, frame: int) -> Picture:
        try:
            self._file.seek(frame)
            self._file.load()
        except Exception as error:  # each of Pillow's decoders has errors of its own
            raise UnusableVideo(f"has the video {self._name}, whose frame {frame} is damaged: {error}") from None
        return self._file


class _FrameList(Clip):
    """A video that is given as one image for each frame, at a constant frame rate."""

    is_sampled = True

    def __init__(self, finder: MediaFinder, video: VideoRef, fps: float) -> None:
        self._finder, self._video = finder, video
        self.times, self.duration = np.arange(len(video.files)) / fps, len(video.files) / fps

    def pictures(self, frames: Sequence[int]) -> Iterator[Picture]:
        for frame in frames:
            source = self._finder.fetch(self._video.files[frame], "frame")
            try:
                picture = decode_image(source)
            except UserError as error:
                raise UnusableVideo(f"has a video whose frame {frame} is damaged: {error}") from None
            if picture.info[IS_ANIMATED]:
                raise UserError(f"frame {frame} of a video is itself an animation; give each video a <video> tag")
            yield picture


class _File(Clip):
    """A video file, decoded with PyAV.

    Opening it scans all packets for their timestamps, without decoding them, because the frame count and rate in a
    file's header are often missing or wrong.
    """

    def __init__(self, opened: Callable[[], Any], name: str) -> None:
        self._opened, self._name = opened, name
        self._open()
        stream = self._stream
        stamps, keys, last_length = self._list_packets()
        self._stamps, self._keys = np.unique(stamps), np.unique(keys)
        self.times = (self._stamps - self._stamps[0]) * float(stream.time_base)
        usual = np.median(np.diff(self.times)) if len(self.times) > 1 else last_length * float(stream.time_base)
        self.duration = float(self.times[-1] + usual)
        self._require_its_whole_length()

    def _open(self) -> None:
        self._container = self._opened()
        if (stream := self._container.streams.best("video")) is None or stream.codec_context is None:
            raise self._unusable("holds no pictures that can be decoded")
        self._stream = stream
        stream.thread_type = "SLICE"  # frame threads can hang a reader that stops early
        stream.codec_context.options = {"err_detect": "explode", "max_pixels": str(MAX_FRAME_PIXELS)}

    def _list_packets(self) -> tuple[list[int], list[int], int]:
        """Scans the video's packets. Returns the frames' timestamps, the key frames', and the last frame's duration.

        All are in units of the stream's time base.
        """
        stamps, keys, length = [], [], 0
        for packet in self._container.demux(self._stream):
            stamp = packet.dts if packet.pts is None else packet.pts
            if packet.is_corrupt:
                raise self._unusable("is cut short or damaged")
            if stamp is None or not packet.size:
                continue
            if packet.is_keyframe:
                keys.append(stamp)
            if not packet.is_discard:
                stamps.append(stamp)
                length = packet.duration or 0
            if len(stamps) > MAX_FRAMES_IN_A_FILE:
                raise self._unusable(f"has more than the limit of {MAX_FRAMES_IN_A_FILE:,} frames")
        if not stamps or not keys:
            raise self._unusable("has no frame that can be decoded")
        return stamps, keys, length

    def _require_its_whole_length(self) -> None:
        """Raises `UnusableVideo` if the video is much shorter than the duration that its file states.

        A download that broke off between two frames shows no other sign of damage.
        """
        stream, container = self._stream, self._container
        if stream.duration:
            stated = float(stream.duration * stream.time_base)
        else:
            # With several streams, the container's duration may be that of the audio.
            end = (container.duration or 0) / 1e6 if len(container.streams) == 1 else 0
            if tag := re.fullmatch(r"(\d+):(\d+):(\d+)\.?\d*", stream.metadata.get("DURATION", "")):  # Matroska's tag
                end = 3600 * int(tag[1]) + 60 * int(tag[2]) + int(tag[3])
            stated = end - float(self._stamps[0] * stream.time_base)
        longest_frame = np.diff(self.times).max(initial=0)
        if self.duration + longest_frame + 1 < 0.9 * stated and len(self.times) != stream.frames:
            raise self._unusable(f"is cut short: it has {self.duration:.1f} of the {stated:.1f} seconds that it states")

    def pictures(self, frames: Sequence[int]) -> Iterator[Picture]:
        orientation = None
        for frame in self._decoded(frames):
            is_mirrored, degrees = orientation = orientation or _orientation(frame)
            # PyAV caches a pixel format converter for each thread. If the converter had threads of its own, a forked
            # child process would wait for them for ever when it frees the converter.
            picture = self._with_square_pixels(frame.to_image(threads=1))
            picture = PIL.ImageOps.mirror(picture) if is_mirrored else picture
            yield picture.rotate(degrees, expand=True) if degrees else picture

    def _with_square_pixels(self, picture: Picture) -> Picture:
        """Stretches a frame to the width at which it is shown, if the file says that its pixels are not square."""
        ratio = self._stream.sample_aspect_ratio
        width = max(round(picture.width * float(ratio)), 1) if ratio else picture.width
        if width * picture.height > MAX_FRAME_PIXELS:
            raise self._unusable(f"is shown at {width:,} x {picture.height:,}, above the limit for a frame")
        return picture if width == picture.width else picture.resize((width, picture.height))

    def _decoded(self, frames: Sequence[int]) -> Iterator[Any]:
        """Yields the PyAV frames with the given indices, by seeking, or by decoding from the start if seeking fails.

        Decoding cannot start at every key frame: an open group of pictures (GOP) refers to earlier frames.
        """
        import av

        # AVI's timestamps are in decoding order, so with B-frames they do not identify the displayed frames.
        has_display_timestamps = not (self._container.format.name == "avi" and self._stream.codec_context.has_b_frames)
        done = 0
        with suppress(av.FFmpegError):
            for frame in self._by_seeking(frames) if has_display_timestamps else ():
                yield frame
                done += 1
        if done < len(frames):
            yield from self._from_the_start(frames[done:], has_display_timestamps)

    def _from_the_start(self, frames: Sequence[int], has_display_timestamps: bool) -> Iterator[Any]:
        """Yields the frames with the given indices by decoding the video from its beginning.

        Frames are identified by timestamp if `has_display_timestamps`, and otherwise by counting.
        """
        self._require_bounded_work(frames, np.full(len(frames), self._stamps[0]))
        self._open()
        decoded = self._container.decode(self._stream)
        frame, number = self._require_intact(next(decoded, None)), 0
        for wanted in frames:
            while frame.pts < self._stamps[wanted] if has_display_timestamps else number < wanted:
                frame, number = self._require_intact(next(decoded, None)), number + 1
            yield frame

    def _by_seeking(self, frames: Sequence[int]) -> Iterator[Any]:
        """Yields the frames with the given indices by seeking to the key frame before each, and decoding from there."""
        wanted = self._stamps[list(frames)]
        keys = self._keys[np.maximum(np.searchsorted(self._keys, wanted, "right") - 1, 0)]
        self._require_bounded_work(frames, keys)
        decoded: Iterator[Any] = iter(())
        frame = None
        for stamp, key in zip(wanted.tolist(), keys.tolist(), strict=True):
            if frame is None or frame.pts < key:
                frame, decoded = self._from_key(key)
            while frame.pts < stamp:
                frame = self._require_intact(next(decoded, None))
            yield frame

    def _from_key(self, key: int) -> tuple[Any, Iterator[Any]]:
        """Seeks to the key frame with timestamp `key`. Returns the first decoded frame, and an iterator over the rest.

        Formats without an index seek only approximately. If the seek overshoots, earlier positions are tried, so the
        first frame may come before the key frame.
        """
        earlier = self._keys[self._keys < key][-2:][::-1].tolist()
        for target in (key, *earlier, int(self._keys[0]) - int(1 / self._stream.time_base)):
            self._container.seek(target, stream=self._stream)
            decoded = self._container.decode(self._stream)
            frame = next(decoded, None)
            if frame is not None and frame.pts is not None and frame.pts <= max(key, self._stamps[0]):
                break
        return self._require_intact(frame), decoded

    def _require_intact(self, frame: Any) -> Any:
        """Returns a decoded frame unchanged, or raises `UnusableVideo` if it is missing or corrupt."""
        if frame is None or frame.pts is None or frame.is_corrupt:
            raise self._unusable("has a frame that is missing or damaged")
        return frame

    def _require_bounded_work(self, frames: Sequence[int], keys: np.ndarray) -> None:
        """Raises `UnusableVideo` if reaching the requested frames would decode more than `MAX_DECODED_PIXELS` pixels.

        Reaching a frame means decoding all frames since its key frame in `keys`, or since the previous requested frame
        if that is later.
        """
        firsts = np.maximum(np.searchsorted(self._stamps, keys), np.r_[0, frames[:-1]])
        count, codec = int((np.array(frames) - firsts).sum()), self._stream.codec_context
        if count * codec.width * codec.height > MAX_DECODED_PIXELS:
            raise self._unusable(
                f"would take {count:,} frames of {codec.width} x {codec.height} to decode; "
                "encode it smaller, or with more key frames"
            )

    def _unusable(self, reason: str) -> UnusableVideo:
        return UnusableVideo(f"has the video {self._name}, which {reason}")


def _orientation(frame: Any) -> tuple[bool, int]:
    """Reads a PyAV frame's display matrix: whether to mirror the frame, and then how far to turn it anticlockwise."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, 0
    (a, b, _), (c, d, _), _ = np.frombuffer(bytes(matrix), np.int32).reshape(3, 3).tolist()
    if is_mirrored := a * d < b * c:
        a, b = -a, -b  # what is left once the mirroring is taken out is a plain rotation
    return is_mirrored, -round(math.degrees(math.atan2(b, a)))
