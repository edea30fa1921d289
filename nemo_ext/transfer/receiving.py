"""An engine rank's part in a refit."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.core.errors import RunError
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.messages import Checksummer, Message, laid_out, two_buffers
from nemo_ext.transfer.relay import RelayInlet
from nemo_ext.transfer.wires import PeerMessage, Wait, one_ahead, open_wire

type _Arrival = list[tuple[Message, Tensor]]


class Destination(Protocol):
    """A rank's parameters. Its wants must cover every element of them."""

    wants: list[NeededBlock]

    def place(self, want: int) -> Tensor:
        """Where the values of the want of this number are to be written."""

    def finish(self, module: str) -> None:
        """All of the module's wants have been written."""


class Receiver:
    """It loads one round's messages while those of the next are on their way."""

    def __init__(self, connection: Connection, engine_rank: int, device: torch.device, into: Destination) -> None:
        """Returns once the trainer's ranks have connected too."""
        self._schedule, self._shard, self._into = connection.schedule, engine_rank % connection.shards, into
        if list(self._schedule.wants[self._shard]) != into.wants:
            raise RunError(f"engine rank {engine_rank} divides the model differently from the first replica's")
        inlet = RelayInlet if connection.transport == "ipc" else _WireInlet
        self._inlet = inlet(connection, engine_rank, device)
        self._seal = Checksummer(self._schedule.largest_message, self._inlet.device)

    @torch.no_grad()
    def receive(self, only_changes: bool) -> int:
        """Returns the bytes that came. Raises RunError, at the end, unless every message is as it was sent."""
        self._seal.next_refit()
        rounds = self._schedule.rounds(only_changes)
        incoming = [each.to_shard(self._shard) for each in rounds]
        verdicts = []
        for arrival, one_round in zip(self._inlet.arrivals(incoming), rounds, strict=True):
            for message, data in arrival:
                verdicts.append(self._seal.is_intact(message, data))
                self._load(message, data)
            for module in one_round.finishes:
                self._into.finish(module)

        messages = [message for each in incoming for message in each]
        for message, is_intact in zip(messages, torch.stack(verdicts).tolist() if verdicts else (), strict=True):
            if not is_intact:
                raise RunError(
                    f"in the refit, message {message.number}, which starts with {message.copies[0].block.tensor}, "
                    "arrived changed"
                )
        return sum(message.size for message in messages)

    def _load(self, message: Message, data: Tensor) -> None:
        for copy, values in message.views(data, self._schedule.dtype):
            wanted = self._into.wants[copy.want].block
            self._into.place(copy.want)[copy.block.within(wanted)].copy_(values)


class _WireInlet:
    def __init__(self, connection: Connection, engine_rank: int, device: torch.device) -> None:
        self._connection, self._rank = connection, engine_rank
        self._wire = open_wire(connection, connection.trainer_ranks + engine_rank, device)
        self.device = self._wire.device

    def arrivals(self, rounds: Sequence[Sequence[Message]]) -> Iterator[_Arrival]:
        buffers = two_buffers(rounds, self.device)
        return one_ahead(self._ask_for(laid_out(each, buffers[number % 2])) for number, each in enumerate(rounds))

    def _ask_for(self, arrival: _Arrival) -> tuple[Wait, _Arrival]:
        parcels = []
        for message, data in arrival:
            parcels.append(PeerMessage(self._connection.source_for(message, self._rank), message.number, data))
        return self._wire.receive(parcels), arrival
