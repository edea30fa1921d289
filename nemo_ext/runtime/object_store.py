"""Keeps large values in Ray's object store, from which each node that needs one fetches it once."""

import ray

from nemo_ext.compat.ray_patches import get_borrowed
from nemo_ext.core.errors import LostWithWorker


class InObjectStore[T]:
    """It lasts while anyone holds it, and the process that made it lives."""

    def __init__(self, value: T) -> None:
        self._reference = ray.put(value)

    def get(self) -> T:
        """An array comes without a copy, and is read-only."""
        try:
            return get_borrowed(self._reference)
        except ray.exceptions.ObjectLostError as error:
            cause = type(error).__name__
            raise LostWithWorker(f"an image was lost with the tool worker or the node that held it ({cause})") from None
