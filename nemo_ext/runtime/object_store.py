"""Keeps large values in Ray's object store, so that each node which needs a value fetches it only once."""

import ray

from nemo_ext.compat.ray_patches import get_borrowed
from nemo_ext.core.errors import StoredValueLost


class InObjectStore[T]:
    """A reference to a value that is put in Ray's object store. The reference is cheap to send to other workers.

    The value lasts as long as some process holds the reference, and its owner is alive. That is the process that stored
    it, or for the result of a call, the caller.
    """

    def __init__(self, value: T | ray.ObjectRef) -> None:
        """Puts a value in the store, or takes Ray's reference to one that is there."""
        self._reference = value if isinstance(value, ray.ObjectRef) else ray.put(value)

    def get(self) -> T:
        """Fetches the value from Ray's object store. An array is returned without a copy, and is read-only.

        Raises StoredValueLost if the process or the node that held the value has died.
        """
        try:
            return get_borrowed(self._reference)
        except ray.exceptions.ObjectLostError as error:
            cause = type(error).__name__
            raise StoredValueLost(
                f"an image or expert routes were lost with the worker or the node that held them ({cause})"
            ) from None
