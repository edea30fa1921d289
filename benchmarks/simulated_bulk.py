"""Stand-ins for the images and expert routes of `benchmarks.scale`, of which a real run has about 35 GB in flight.

A stand-in has the real shape, but takes little memory as long as it stays away from the driver. If the driver receives
one, it becomes a real array there, which the driver then has to copy and send like any other.
"""

import numpy as np

LAYERS, TOP_K, IMAGE_SIDE = 48, 8, 896
# Ray sends a value of under 100 KiB to its owner, here the driver, and leaves only larger ones in the object store.
_BALLAST = np.zeros(100 * 1024, np.uint8)


class StandIn(np.ndarray):
    """An array whose last axis always counts up from 0, and which is pickled as little more than its shape."""

    is_in_driver = False
    bytes_in_driver = 0  # the total size of the stand-ins that the driver has received

    def __reduce_ex__(self, protocol):
        return _of_shape, (self.shape, _BALLAST)


def routes(positions):
    """Returns a stand-in for the experts that Qwen3-VL-30B-A3B chose at this many positions."""
    return _of_shape((int(positions), LAYERS, TOP_K))


def pixels():
    """Returns a stand-in for the pixels of one image."""
    return _of_shape((IMAGE_SIDE, IMAGE_SIDE, 3))


def _of_shape(shape, ballast=None):
    array = np.broadcast_to(np.tile(np.arange(shape[2], dtype=np.uint8), (shape[1], 1)), shape)
    if StandIn.is_in_driver:
        StandIn.bytes_in_driver += array.size
        return array.copy()
    return array.view(StandIn)
