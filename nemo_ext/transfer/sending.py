"""A trainer rank's part in a refit."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.transfer.blocks import Block
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.messages import Checksummer, Message, laid_out, two_buffers
from nemo_ext.transfer.relay import RelayOutlet
from nemo_ext.transfer.schedule import Round
from nemo_ext.transfer.wires import PeerMessage, one_ahead, open_wire

type _Sends = list[tuple[Message, list[int]]]  # one round's, each with the engine ranks that it goes to


class Supply(Protocol):
    """A rank's weights."""

    def write(self, block: Block, held: Block, out: Tensor) -> None:
        """Fills `out` with the present values of a block, which lies within one that the rank holds."""


class Sender:
    """It packs one round's messages while those of the last are on their way."""

    def __init__(self, connection: Connection, rank: int, device: torch.device, supply: Supply) -> None:
        """Returns once the engines have connected too."""
        self._schedule, self._device, self._supply = connection.schedule, device, supply
        self._seal = Checksummer(self._schedule.largest_message, device)
        self._sends: dict[bool, list[_Sends]] = {}
        for only_changes in (False, True):
            self._sends[only_changes] = [_sends(connection, rank, each) for each in self._schedule.rounds(only_changes)]
        outlet = RelayOutlet if connection.transport == "ipc" else _WireOutlet
        self._outlet = outlet(connection, rank, device)

    @torch.no_grad()
    def send(self, only_changes: bool) -> None:
        """Every rank of both sides must take part, and agree on `only_changes`."""
        self._seal.next_refit()
        self._outlet.carry(self._schedule.rounds(only_changes), self._packed(self._sends[only_changes]))

    def _packed(self, rounds: Sequence[_Sends]) -> Iterator[list[PeerMessage]]:
        messages = [[message for message, _ in sends] for sends in rounds]
        buffers = two_buffers(messages, self._device)
        for number, sends in enumerate(rounds):
            parcels = []
            places = laid_out(messages[number], buffers[number % 2])
            for (message, data), (_, destinations) in zip(places, sends, strict=True):
                for copy, out in message.views(data, self._schedule.dtype):
                    self._supply.write(copy.block, copy.held, out)
                self._seal.close(message, data)
                parcels += [PeerMessage(engine_rank, message.number, data) for engine_rank in destinations]
            yield parcels


def _sends(connection: Connection, rank: int, one_round: Round) -> _Sends:
    return [(message, ranks) for message in one_round.messages if (ranks := connection.destinations(message, rank))]


class _WireOutlet:
    def __init__(self, connection: Connection, rank: int, device: torch.device) -> None:
        self._wire, self._first_engine_rank = open_wire(connection, rank, device), connection.trainer_ranks

    def carry(self, rounds: Sequence[Round], outgoing: Iterable[list[PeerMessage]]) -> None:
        # A transfer keeps its parcels, or their buffer could be used for something else while NCCL still reads it.
        for _ in one_ahead((self._wire.send(self._addressed(parcels)), parcels) for parcels in outgoing):
            pass

    def _addressed(self, parcels: list[PeerMessage]) -> list[PeerMessage]:
        return [parcel._replace(peer=self._first_engine_rank + parcel.peer) for parcel in parcels]
