"""Three-axis rotary positions: time, row and column."""

import numpy as np

from nemo_ext.trajectory import Trajectory


def mrope_positions(trajectory: Trajectory) -> np.ndarray:
    """Text counts up on all axes. An image spreads over rows and columns, and text resumes past its longer side."""
    positions = np.empty((3, len(trajectory)), np.int64)
    done = position = 0
    for span in trajectory.images:
        positions[:, done : span.start] = position + np.arange(span.start - done)
        position += span.start - done
        positions[:, span.start : span.stop] = position + np.indices((1, *span.image.grid)).reshape(3, -1)
        position += max(span.image.grid)
        done = span.stop
    positions[:, done:] = position + np.arange(len(trajectory) - done)
    return positions
