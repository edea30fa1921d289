"""Passes new weights from a trainer rank to the engine rank on the same GPU, through CUDA IPC.

NCCL cannot connect two processes on one GPU. So each trainer rank receives the messages meant for the engine rank on
its GPU, into buffers that the two processes share. They tell each other over a Unix socket when a buffer has been
filled or emptied.
"""

from collections.abc import Iterable, Iterator, Sequence
from multiprocessing.connection import Client, Listener
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from nemo_ext.core.errors import RunError
from nemo_ext.system.allocator import without_expandable_segments
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.messages import Message, double_buffer, split_buffer
from nemo_ext.transfer.schedule import Round
from nemo_ext.transfer.transports import PeerMessage, Wait, overlap_transfers, wait_for

# The position of the device among `rebuild_cuda_tensor`'s arguments. The two processes number their GPUs differently.
_DEVICE_ARGUMENT = 6


class RelaySender:
    """Passes new weights from a trainer rank to the inference engine rank on the same GPU, through CUDA IPC.

    Weights for an engine rank on another GPU go first to the trainer rank there, through the trainer's own process
    group.
    """

    def __init__(self, connection: Connection, rank: int, device: torch.device) -> None:
        self._connection, self._rank, self._device = connection, rank, device
        with Listener(family="AF_UNIX") as listener:  # the socket is in a folder that only this user can enter
            connection.open_store().set(f"relay {rank}", str(listener.address))
            self._engine = listener.accept()
        self._engine.send(_gpu_identity(device))

    def send_rounds(self, rounds: Sequence[Round], outgoing: Iterable[list[PeerMessage]]) -> None:
        """Sends this trainer rank's weights, and hands those addressed to this GPU to its inference engine rank.

        A round is a set of messages that travel at the same time. `outgoing` yields each round's messages, with engine
        ranks as their peers. Returns once the engine rank has read the last round.
        """
        incoming = [each.to_shard(self._rank % self._connection.shards) for each in rounds]
        with without_expandable_segments():
            buffers = double_buffer(incoming, self._device)
        self._engine.send(_ipc_handle(buffers))

        def transfers() -> Iterator[tuple[Wait, None]]:
            for number, (sends, messages) in enumerate(zip(outgoing, incoming, strict=True)):
                if number >= 2:
                    self._engine.recv()  # wait until the engine has read this buffer's previous round
                yield self._exchange(sends, split_buffer(messages, buffers[number % 2])), None

        for _ in overlap_transfers(transfers()):
            _finish_work_on(self._device)
            self._engine.send("filled")
        for _ in rounds[-2:]:
            self._engine.recv()

    def _exchange(self, sends: Sequence[PeerMessage], receives: Sequence[tuple[Message, Tensor]]) -> Wait:
        """Starts sending and receiving weights between trainer ranks, and returns a function that waits for them.

        This moves each message to the GPU of the inference engine rank that it is for.
        """
        to_itself = {number: data for peer, number, data in sends if peer == self._rank}
        operations = []
        for peer, number, data in sends:
            if peer != self._rank:
                operations.append(dist.P2POp(dist.isend, data, peer, tag=number))
        for message, data in receives:
            if (source := self._connection.source_for(message, self._rank)) == self._rank:
                data.copy_(to_itself[message.number])
            else:
                operations.append(dist.P2POp(dist.irecv, data, source, tag=message.number))
        return wait_for(dist.batch_isend_irecv(operations) if operations else [])


class RelayReceiver:
    """Reads an inference engine rank's new weights from the CUDA IPC buffers of the trainer rank on the same GPU.

    Raises RunError on creation unless the trainer rank with the same number is on the same GPU.
    """

    def __init__(self, connection: Connection, engine_rank: int, device: torch.device) -> None:
        self.device = device
        self._trainer = Client(connection.open_store().get(f"relay {engine_rank}").decode(), family="AF_UNIX")
        if self._trainer.recv() != _gpu_identity(device):
            raise RunError(f"engine rank {engine_rank} is not on the GPU of trainer rank {engine_rank}")

    def arrivals(self, rounds: Sequence[Sequence[Message]]) -> Iterator[list[tuple[Message, Tensor]]]:
        """Yields each round of weights (messages sent together) as the trainer rank on this GPU puts it in a buffer.

        Each message comes with its bytes, which stay valid only until the next round is requested.
        """
        buffers = _open_ipc_handle(self._trainer.recv(), self.device)
        for number, messages in enumerate(rounds):
            self._trainer.recv()
            yield split_buffer(messages, buffers[number % 2])
            _finish_work_on(self.device)
            self._trainer.send("emptied")


def _gpu_identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _finish_work_on(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def _ipc_handle(buffers: Tensor) -> list[Any]:
    """Returns the picklable arguments with which another process can open a CUDA tensor without copying it."""
    _, arguments = reduce_tensor(buffers)
    return list(arguments)


def _open_ipc_handle(arguments: list[Any], device: torch.device) -> Tensor:
    """Opens another process's CUDA tensor from the result of `_ipc_handle`, under this process's number for the GPU."""
    arguments[_DEVICE_ARGUMENT] = device.index
    return rebuild_cuda_tensor(*arguments)
