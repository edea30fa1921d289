"""Position ids for Qwen's multimodal RoPE (mRoPE), which has three axes: time, row and column."""

from collections.abc import Callable

import numpy as np

from nemo_ext.core.trajectory import Image, Trajectory, Video

# Consecutive image tokens: their offset within the image or video, and their [3, tokens] positions counted from 0.
type PositionBlock = tuple[int, np.ndarray]


def image_position_blocks(image: Image) -> list[PositionBlock]:
    """Returns the relative multimodal RoPE positions of an image's tokens, as a list of (token offset, positions).

    An image gives one such block, with each token's row and column and a time of 0. A video gives one for each pair of
    frames, as if each pair were a separate image.
    """
    spread = np.indices((1, *image.grid)).reshape(3, -1)
    starts = image.feature_positions[:: spread.shape[1]] if isinstance(image, Video) else [0]
    return [(int(start), spread) for start in starts]


def mrope_positions(
    trajectory: Trajectory, blocks_of: Callable[[Image], list[PositionBlock]] = image_position_blocks
) -> np.ndarray:
    """Returns the multimodal RoPE position ids of a trajectory's tokens, as [3, tokens].

    Text counts up on all three axes together. `blocks_of` gives the relative positions within an image or a video.
    After each block, counting resumes one past the block's largest position on any axis.
    """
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
