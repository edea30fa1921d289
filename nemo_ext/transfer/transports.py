"""Non-blocking point-to-point sends and receives between trainer ranks and engine ranks, over gloo or NCCL."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_ext.system.ports import free_port
from nemo_ext.transfer.connection import Connection

type Wait = Callable[[], None]  # waits for transfers that have been started


class PeerMessage(NamedTuple):
    """The bytes of one message of weights to send or receive, with the trainer or engine rank at the other end."""

    peer: int  # the rank to send to or to receive from
    number: int  # the message's number, used as the tag
    data: Tensor  # the bytes to send, or the buffer to receive into


class Transport(Protocol):
    """A point-to-point transport between all trainer ranks and all engine ranks.

    The trainer's ranks are numbered first, and the engines' ranks after them.
    """

    device: torch.device  # the device on which receive buffers must be

    def send(self, messages: Sequence[PeerMessage]) -> Wait:
        """Starts sending the messages, and returns a function that waits for the sends to finish.

        The messages' bytes must not change until that function has returned.
        """

    def receive(self, messages: Sequence[PeerMessage]) -> Wait:
        """Starts receiving into the messages' buffers, and returns a function that waits until they are filled."""


def open_transport(connection: Connection, rank: int, device: torch.device) -> Transport:
    """Connects this rank to the NCCL or gloo transport. Blocks until every trainer and engine rank has called it."""
    if connection.transport == "nccl":
        return _NcclTransport(connection, rank, device)
    return _GlooTransport(connection, rank)


def overlap_transfers[T](transfers: Iterable[tuple[Wait, T]]) -> Iterator[T]:
    """Waits for each transfer in turn and yields its value, having first started the next transfer.

    `transfers` must be lazy: taking an item starts a transfer, and gives its wait function and a value. The caller's
    work on one value then overlaps with the next transfer.
    """
    for (wait, value), _ in itertools.pairwise(itertools.chain(transfers, [None])):  # type: ignore[misc]
        wait()
        yield value


def wait_for(works: Sequence[Any]) -> Wait:
    """Returns a function that waits for all the given asynchronous `torch.distributed` operations."""

    def wait() -> None:
        for work in works:
            work.wait()

    return wait


class _GlooTransport:
    """A transport over a gloo process group, which sends through CPU memory."""

    device = torch.device("cpu")

    def __init__(self, connection: Connection, rank: int) -> None:
        ranks = connection.trainer_ranks + connection.engine_ranks
        self._group: Any = dist.ProcessGroupGloo(connection.open_store(), rank, ranks, connection.timeout)

    def send(self, messages: Sequence[PeerMessage]) -> Wait:
        return wait_for([self._group.send([data.cpu()], peer, number) for peer, number, data in messages])

    def receive(self, messages: Sequence[PeerMessage]) -> Wait:
        return wait_for([self._group.recv([data], peer, number) for peer, number, data in messages])


class _NcclTransport:
    """A GPU-to-GPU transport over NCCL, on a CUDA stream of its own.

    It uses vLLM's communicator, which can connect processes that already belong to different `torch.distributed`
    groups.
    """

    def __init__(self, connection: Connection, rank: int, device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        store = connection.open_store()
        if rank == 0:
            store.set("nccl port", str(free_port(connection.host)))
        port, ranks = int(store.get("nccl port")), connection.trainer_ranks + connection.engine_ranks
        # vLLM moves a thread to a new stream unless it has seen one being set, and the trainer must stay on its own.
        torch.cuda.set_stream(torch.cuda.current_stream(device))
        self._communicator = stateless_init_process_group(connection.host, port, rank, ranks, device)
        if self._communicator.disabled:  # a disabled communicator silently does nothing on every call
            raise RuntimeError("vLLM could not load NCCL, or VLLM_DISABLE_PYNCCL is set")
        self.device, self._stream = device, torch.cuda.Stream(device)

    def __del__(self) -> None:
        if hasattr(self, "_stream"):
            self._communicator.destroy()

    def send(self, messages: Sequence[PeerMessage]) -> Wait:
        return self._start(self._communicator.send, messages)

    def receive(self, messages: Sequence[PeerMessage]) -> Wait:
        return self._start(self._communicator.recv, messages)

    def _start(self, operation: Callable[..., None], messages: Sequence[PeerMessage]) -> Wait:
        """Queues the sends or receives on the transport's stream, after the work already on the current stream.

        The returned function makes the current stream wait for the transfers. It does not block the CPU.
        """
        computing = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(computing)
        self._communicator.group_start()
        for peer, _, data in messages:
            operation(data, peer, self._stream)
        self._communicator.group_end()
        done = self._stream.record_event()
        return lambda: computing.wait_event(done)
