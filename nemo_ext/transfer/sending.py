"""The trainer's side of a weight refit: packs one rank's weights into messages and sends them to the engines."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.transfer.blocks import Block
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.messages import Checksummer, Message, double_buffer, split_buffer
from nemo_ext.transfer.relay import RelaySender
from nemo_ext.transfer.schedule import Round
from nemo_ext.transfer.transports import PeerMessage, open_transport, overlap_transfers

type _Sends = list[tuple[Message, list[int]]]  # one round's messages, each with the engine ranks that it goes to


class WeightSource(Protocol):
    """The interface through which one trainer rank's current weights are read, to be sent to the inference engines."""

    def write(self, block: Block, held: Block, out: Tensor) -> None:
        """Fills `out` with the current values of the weight slice `block`, a part of this rank's slice `held`."""


class Sender:
    """Sends one trainer rank's weights to the ranks of the inference engines.

    The weights go in rounds of bounded size. It packs one round while the previous one is in transit.
    """

    def __init__(self, connection: Connection, rank: int, device: torch.device, supply: WeightSource) -> None:
        """Connects a trainer rank to the inference engines' ranks to send them weights, and blocks until they join."""
        self._schedule, self._device, self._supply = connection.schedule, device, supply
        self._checksummer = Checksummer(self._schedule.largest_message, device)
        self._sends: dict[bool, list[_Sends]] = {}
        for only_changes in (False, True):
            self._sends[only_changes] = [_sends(connection, rank, each) for each in self._schedule.rounds(only_changes)]
        sender_class = RelaySender if connection.transport == "ipc" else _DirectSender
        self._outgoing = sender_class(connection, rank, device)

    @torch.no_grad()
    def send(self, only_changes: bool) -> None:
        """Sends this trainer rank's share of the current weights to the inference engines.

        With `only_changes`, modules that training does not change are skipped. Every trainer rank and engine rank must
        take part, with the same value of `only_changes`.
        """
        self._checksummer.next_refit()
        self._outgoing.send_rounds(self._schedule.rounds(only_changes), self._packed(self._sends[only_changes]))

    def _packed(self, rounds: Sequence[_Sends]) -> Iterator[list[PeerMessage]]:
        """Copies this rank's weights into checksummed messages, and yields them addressed to the engine ranks.

        Each item is one round: the messages that travel at the same time.
        """
        messages = [[message for message, _ in sends] for sends in rounds]
        buffers = double_buffer(messages, self._device)
        for number, sends in enumerate(rounds):
            peer_messages = []
            places = split_buffer(messages[number], buffers[number % 2])
            for (message, data), (_, destinations) in zip(places, sends, strict=True):
                for copy, out in message.views(data, self._schedule.dtype):
                    self._supply.write(copy.block, copy.held, out)
                self._checksummer.close(message, data)
                peer_messages += [PeerMessage(engine_rank, message.number, data) for engine_rank in destinations]
            yield peer_messages


def _sends(connection: Connection, rank: int, one_round: Round) -> _Sends:
    """Returns the messages of weights that a trainer rank sends in one round of a transfer, with their engine ranks."""
    return [(message, ranks) for message in one_round.messages if (ranks := connection.destinations(message, rank))]


class _DirectSender:
    """Sends a trainer rank's weights directly to the inference engines' ranks, over gloo or NCCL."""

    def __init__(self, connection: Connection, rank: int, device: torch.device) -> None:
        self._transport, self._first_engine_rank = open_transport(connection, rank, device), connection.trainer_ranks

    def send_rounds(self, rounds: Sequence[Round], outgoing: Iterable[list[PeerMessage]]) -> None:
        """Sends each list of weight messages in `outgoing` to its inference engine ranks, and waits for them all."""
        # Each transfer keeps a reference to its messages, or their buffer could be reused while NCCL still reads it.
        for _ in overlap_transfers(
            (self._transport.send(self._addressed(peer_messages)), peer_messages) for peer_messages in outgoing
        ):
            pass

    def _addressed(self, peer_messages: list[PeerMessage]) -> list[PeerMessage]:
        """Converts each message's destination from an engine rank to its rank in the gloo or NCCL group.

        In that group, the trainer's ranks come first.
        """
        return [each._replace(peer=self._first_engine_rank + each.peer) for each in peer_messages]
