"""The trainer's end of vLLM's own NCCL and CUDA IPC transfers."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

from nemo_ext.models.buckets import Bucket
from nemo_ext.ports import free_port
from nemo_ext.trainer.connection import Connection


class _Buckets(base.WeightSource):
    def __init__(self, buckets: Sequence[Bucket], stream: Callable[[], Iterator[tuple[str, Tensor]]]) -> None:
        self._buckets, self._stream = buckets, stream

    def metadata(self) -> list[Any]:
        return [base.ParamMeta(str(index), torch.uint8, (bucket.size,)) for index, bucket in enumerate(self._buckets)]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return self._stream()


def open_sender(
    connection: Connection, rank: int, buckets: Sequence[Bucket], stream: Callable[[], Iterator[tuple[str, Tensor]]]
) -> Any:
    """vLLM's sender, whose `send_weights` takes the buckets from a new `stream()` each time."""
    if connection.transport == "ipc":
        # Packed, one buffer is used again and again; unpacked, the whole model would be held at once.
        size = max(bucket.size for bucket in buckets)
        info = IPCTrainerInitInfo(rank=rank, packed=True, packed_buffer_size_bytes=size)
    else:
        info = NCCLTrainerInitInfo(
            rank=rank,
            master_address=connection.host,
            master_port=free_port(connection.host) if rank == 0 else 0,
            world_size=1 + len(connection.engines) * connection.ranks_per_engine,
            packed=False,  # a bucket is packed already
        )
    return WeightTransferTrainerFactory.trainer_init(info, client=connection, source=_Buckets(buckets, stream))
