"""Sends and receives between two ranks at a time, without waiting: over gloo, or over NCCL."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_ext.system.ports import free_port
from nemo_ext.transfer.connection import Connection

type Wait = Callable[[], None]


class PeerMessage(NamedTuple):
    """A message's bytes, and the rank at the other end."""

    peer: int
    number: int
    data: Tensor


class Wire(Protocol):
    """Joins the trainer's ranks and, numbered after them, the engines'."""

    device: torch.device  # where it receives

    def send(self, parcels: Sequence[PeerMessage]) -> Wait:
        """Their bytes must stay as they are until the wait has returned."""

    def receive(self, parcels: Sequence[PeerMessage]) -> Wait:
        """Fills them."""


def open_wire(connection: Connection, rank: int, device: torch.device) -> Wire:
    """Returns once every rank of both sides has called it."""
    if connection.transport == "nccl":
        return _NcclWire(connection, rank, device)
    return _GlooWire(connection, rank)


def one_ahead[T](transfers: Iterable[tuple[Wait, T]]) -> Iterator[T]:
    """Yields what goes with each transfer once that has ended, and the next has been started."""
    for (wait, value), _ in itertools.pairwise(itertools.chain(transfers, [None])):  # type: ignore[misc]
        wait()
        yield value


def wait_for(works: Sequence[Any]) -> Wait:
    """A wait for all of torch's transfers."""

    def wait() -> None:
        for work in works:
            work.wait()

    return wait


class _GlooWire:
    device = torch.device("cpu")

    def __init__(self, connection: Connection, rank: int) -> None:
        ranks = connection.trainer_ranks + connection.engine_ranks
        self._group: Any = dist.ProcessGroupGloo(connection.open_store(), rank, ranks, connection.timeout)

    def send(self, parcels: Sequence[PeerMessage]) -> Wait:
        return wait_for([self._group.send([data.cpu()], peer, number) for peer, number, data in parcels])

    def receive(self, parcels: Sequence[PeerMessage]) -> Wait:
        return wait_for([self._group.recv([data], peer, number) for peer, number, data in parcels])


class _NcclWire:
    """vLLM's communicator, which can join processes that each belong to a group of torch's already."""

    def __init__(self, connection: Connection, rank: int, device: torch.device) -> None:
        from vllm.distributed.weight_transfer.nccl_common import stateless_init_process_group

        store = connection.open_store()
        if rank == 0:
            store.set("nccl port", str(free_port(connection.host)))
        port, ranks = int(store.get("nccl port")), connection.trainer_ranks + connection.engine_ranks
        self._communicator = stateless_init_process_group(connection.host, port, rank, ranks, device)
        if self._communicator.disabled:  # it would then return from every call without doing anything
            raise RuntimeError("vLLM could not load NCCL, or VLLM_DISABLE_PYNCCL is set")
        self.device, self._stream = device, torch.cuda.Stream(device)

    def __del__(self) -> None:
        if hasattr(self, "_stream"):
            self._communicator.destroy()

    def send(self, parcels: Sequence[PeerMessage]) -> Wait:
        return self._start(self._communicator.send, parcels)

    def receive(self, parcels: Sequence[PeerMessage]) -> Wait:
        return self._start(self._communicator.recv, parcels)

    def _start(self, operation: Callable[..., None], parcels: Sequence[PeerMessage]) -> Wait:
        computing = torch.cuda.current_stream(self.device)
        self._stream.wait_stream(computing)
        self._communicator.group_start()
        for peer, _, data in parcels:
            operation(data, peer, self._stream)
        self._communicator.group_end()
        done = self._stream.record_event()
        return lambda: computing.wait_event(done)
