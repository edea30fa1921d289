"""Keeps large values in Ray's object store, from which each node that needs one fetches it once."""

import ray


class InObjectStore[T]:
    """It lasts while anyone holds it, and the process that made it lives."""

    def __init__(self, value: T) -> None:
        self._reference = ray.put(value)

    def get(self) -> T:
        """An array comes without a copy, and is read-only."""
        return ray.get(self._reference)
