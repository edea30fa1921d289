"""Three-axis rotary positions: time, row and column."""

from collections.abc import Callable

import numpy as np

from nemo_ext.core.trajectory import Image, Trajectory, Video

type Block = tuple[int, np.ndarray]  # a first place, and [3, tokens] of positions that count from 0


def as_images(image: Image) -> list[Block]:
    """An image spreads over rows and columns, and so does each pair of a video."""
    spread = np.indices((1, *image.grid)).reshape(3, -1)
    starts = image.feature_places[:: spread.shape[1]] if isinstance(image, Video) else [0]
    return [(int(start), spread) for start in starts]


def mrope_positions(trajectory: Trajectory, blocks_of: Callable[[Image], list[Block]] = as_images) -> np.ndarray:
    """Text counts up on all axes, and after a block resumes past the largest position on any."""
    positions = np.empty((3, len(trajectory)), np.int64)
    done = position = 0
    for span in trajectory.images:
        for offset, block in blocks_of(span.image):
            start = span.start + offset
            positions[:, done:start] = position + np.arange(start - done)
            position += start - done
            done = start + block.shape[1]
            positions[:, start:done] = position + block
            position += block.max() + 1
    positions[:, done:] = position + np.arange(len(trajectory) - done)
    return positions
