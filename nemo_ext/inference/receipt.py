"""Accounts for the weights that reach an engine."""

from collections.abc import Iterable, Iterator, Sequence

from torch import Tensor

from nemo_ext.errors import RunError
from nemo_ext.models.buckets import Bucket, Chunk, checksum


class Receipt:
    """An engine rank's record of one refit."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._checksums: dict[int, int] = {}
        self.loaded: set[str] = set()  # the engine's own parameter names

    def unpack(self, name: str, data: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        """The rows of each tensor in a bucket."""
        self._checksums[int(name)] = checksum(data)
        return self._buckets[int(name)].views(data)

    def require_loaded(self, parameters: Iterable[str]) -> None:
        """Raises unless each of these has been written."""
        if missing := sorted(set(parameters) - self.loaded):
            raise RunError(f"the refit left {len(missing)} of the engine's parameters unset, such as {missing[0]}")

    def require_checksums(self, sent: Sequence[int]) -> None:
        """Raises unless every bucket came as it was sent."""
        for index, (bucket, expected) in enumerate(zip(self._buckets, sent, strict=True)):
            if self._checksums.get(index) != expected:
                fate = "arrived changed" if index in self._checksums else "never arrived"
                raise RunError(f"in the refit, bucket {index}, which starts with {bucket.chunks[0].name}, {fate}")
