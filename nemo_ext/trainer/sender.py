"""Sends the trainer's weights straight to the engines in buckets.

Each bucket travels as one tensor of bytes named by its number, so no transport ever meets a tensor above its limit.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext

from torch import Tensor

from nemo_ext.allocator import without_expandable_segments
from nemo_ext.models.buckets import Bucket, checksum
from nemo_ext.trainer.connection import Connection


class WeightSender:
    """Lives on every trainer rank, so that weights never pass through the driver."""

    def __init__(
        self,
        connection: Connection,
        rank: int,
        buckets: Sequence[Bucket],
        gather: Callable[[bool], Iterator[tuple[Bucket, Tensor]]],
    ) -> None:
        self._connection, self._rank, self._gather = connection, rank, gather
        self._checksums: list[int] = []
        self._transfer: Callable[[], None] = self._through_host_memory
        if connection.transport != "host":
            from nemo_ext.trainer.vllm_sender import open_sender

            self._transfer = open_sender(connection, rank, buckets, self._named_buckets).send_weights

    def send(self) -> list[int]:
        """Rank 0 returns each bucket's checksum."""
        self._checksums = []
        with without_expandable_segments() if self._connection.transport == "ipc" else nullcontext():
            self._transfer()
        return self._checksums

    def _named_buckets(self) -> Iterator[tuple[str, Tensor]]:
        # With CUDA IPC each engine rank reads from the trainer rank on its own GPU.
        for index, (_, data) in enumerate(self._gather(self._connection.transport == "ipc")):
            if self._rank == 0:
                self._checksums.append(checksum(data))
            yield str(index), data

    def _through_host_memory(self) -> None:
        if self._rank == 0:
            self._connection.start_weight_update()
        for name, data in self._named_buckets():
            if self._rank == 0:
                self._connection.update_weights({"name": name, "data": data.cpu().numpy()})
        if self._rank == 0:
            self._connection.finish_weight_update()
