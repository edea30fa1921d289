"""Loads weights from files into the inference replicas, for the commands that generate but do not train."""

from nemo_ext.inference.engine import Engine
from nemo_ext.inference.router import Router
from nemo_ext.transfer.reading import BlockReader
from nemo_ext.weights.publisher import Publisher


class WeightsFromDisk(Publisher):
    """Loads a stored model or checkpoint into the inference replicas, with no trainer.

    Each engine rank reads its own shard from the files.
    """

    def __init__(self, router: Router, reader: BlockReader, weight_version: int, restarts: int) -> None:
        """Prepares to load weights from disk, through `reader`, into the inference replicas behind `router`.

        `weight_version` is the number of steps that the weights had been trained for.
        """
        super().__init__(router, restarts)
        self._reader, self._weight_version = reader, weight_version

    async def publish(self) -> None:
        """Loads the stored weights into the inference replicas. Nothing is generated before this call."""
        async with self._lock:
            await self._refit()

    def _load_weights(self) -> int:
        self._on_engines(Engine.read_weights, self._reader)
        self._on_engines(Engine.commit, self._weight_version)
        return self._weight_version
