"""Helpers that generate video frames and write video files for tests."""

from fractions import Fraction

import av
import numpy as np

CODECS = {".webm": "libvpx-vp9", ".avi": "mpeg4", ".mpg": "mpeg2video"}


def numbered(number, width=96, height=64):
    """Returns a video frame that encodes `number` in binary as eight stripes, which stay readable after compression."""
    stripes = 40 + 170 * (number >> np.arange(8) & 1)
    return np.broadcast_to(stripes.repeat(width // 8)[None, :, None], (height, width, 3)).astype(np.uint8)


def number_of(frame):
    stripes = np.array([part.mean() for part in np.array_split(np.asarray(frame), 8, axis=1)])
    return int(((stripes > 125) << np.arange(8)).sum())


def write_clip(
    path,
    frames,
    times=None,
    fps=25,
    rotation=0,
    key_every=12,
    codec=None,
    options=None,
    sound=False,
    **container_options,
):
    """Writes a video file, and returns its path.

    `frames` is a list of RGB arrays, or a count of numbered frames to generate. `times` gives each frame's timestamp in
    seconds, for a variable frame rate.
    """
    frames = [numbered(number) for number in range(frames)] if isinstance(frames, int) else frames
    with av.open(str(path), "w", options=container_options) as container:
        stream = container.add_stream(codec or CODECS.get(path.suffix, "libx264"), rate=fps, options=options)
        stream.height, stream.width, _ = frames[0].shape
        stream.gop_size = key_every
        if times is not None:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if rotation:
            stream.set_display_rotation(rotation)
        audio = container.add_stream("libopus", rate=48000, layout="mono") if sound else None
        for number, pixels in enumerate(frames):
            if audio:
                silence = av.AudioFrame.from_ndarray(np.zeros((1, 48000 // fps), np.int16), "s16", "mono")
                silence.sample_rate, silence.pts = 48000, number * 48000 // fps
                container.mux(audio.encode(silence))
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            if times is not None:
                frame.pts, frame.time_base = round(1000 * times[number]), Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def moving(count, width=96, height=64, seed=0):
    """Returns `count` video frames of coarse random noise that drifts sideways."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    return [np.roll(coarse.repeat(8, 0).repeat(8, 1), 3 * number, axis=1) for number in range(count)]
