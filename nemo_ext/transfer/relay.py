"""The last step of a refit on shared GPUs.

NCCL cannot join two processes on one GPU. So each trainer rank receives the messages of the engine rank beside it,
into buffers that the two share through CUDA IPC. They tell each other over a local socket whose turn it is.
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
from nemo_ext.transfer.messages import Message, laid_out, two_buffers
from nemo_ext.transfer.schedule import Round
from nemo_ext.transfer.wires import PeerMessage, Wait, one_ahead, wait_for

_DEVICE_ARGUMENT = 6  # of rebuild_cuda_tensor; the two processes number their GPUs differently


class RelayOutlet:
    """The trainer's end. Between its ranks, messages go through their own process group."""

    def __init__(self, connection: Connection, rank: int, device: torch.device) -> None:
        self._connection, self._rank, self._device = connection, rank, device
        with Listener(family="AF_UNIX") as listener:  # in a folder that only this user can enter
            connection.open_store().set(f"relay {rank}", str(listener.address))
            self._engine = listener.accept()
        self._engine.send(_gpu_identity(device))

    def carry(self, rounds: Sequence[Round], outgoing: Iterable[list[PeerMessage]]) -> None:
        """Sends each round's parcels, whose peers are engine ranks, and passes on what comes for this GPU."""
        incoming = [each.to_shard(self._rank % self._connection.shards) for each in rounds]
        with without_expandable_segments():
            buffers = two_buffers(incoming, self._device)
        self._engine.send(_shared(buffers))

        def transfers() -> Iterator[tuple[Wait, None]]:
            for number, (sends, messages) in enumerate(zip(outgoing, incoming, strict=True)):
                if number >= 2:
                    self._engine.recv()  # it has emptied this buffer
                yield self._exchange(sends, laid_out(messages, buffers[number % 2])), None

        for _ in one_ahead(transfers()):
            _finish_work_on(self._device)
            self._engine.send("filled")
        for _ in rounds[-2:]:
            self._engine.recv()

    def _exchange(self, sends: Sequence[PeerMessage], receives: Sequence[tuple[Message, Tensor]]) -> Wait:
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


class RelayInlet:
    """The engine's end."""

    def __init__(self, connection: Connection, engine_rank: int, device: torch.device) -> None:
        self.device = device
        self._trainer = Client(connection.open_store().get(f"relay {engine_rank}").decode(), family="AF_UNIX")
        if self._trainer.recv() != _gpu_identity(device):
            raise RunError(f"engine rank {engine_rank} is not on the GPU of trainer rank {engine_rank}")

    def arrivals(self, rounds: Sequence[Sequence[Message]]) -> Iterator[list[tuple[Message, Tensor]]]:
        """Each round's messages, whose bytes are valid until the next is asked for."""
        buffers = _opened(self._trainer.recv(), self.device)
        for number, messages in enumerate(rounds):
            self._trainer.recv()
            yield laid_out(messages, buffers[number % 2])
            _finish_work_on(self.device)
            self._trainer.send("emptied")


def _gpu_identity(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid)


def _finish_work_on(device: torch.device) -> None:
    torch.cuda.current_stream(device).synchronize()


def _shared(buffers: Tensor) -> list[Any]:
    _, arguments = reduce_tensor(buffers)
    return list(arguments)


def _opened(arguments: list[Any], device: torch.device) -> Tensor:
    arguments[_DEVICE_ARGUMENT] = device.index
    return rebuild_cuda_tensor(*arguments)
