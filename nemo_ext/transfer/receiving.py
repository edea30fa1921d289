"""The inference engine's side of a refit: receives the trainer's new weights into one rank's parameters."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.core.errors import RunError
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.messages import Checksummer, Message, double_buffer, split_buffer
from nemo_ext.transfer.relay import RelayReceiver
from nemo_ext.transfer.transports import PeerMessage, Wait, open_transport, overlap_transfers

type _Arrival = list[tuple[Message, Tensor]]  # one round's messages, each with its bytes


class WeightDestination(Protocol):
    """The interface through which new weights are written into the parameters of one inference engine rank."""

    needed_blocks: list[
        NeededBlock
    ]  # the blocks that this rank needs, which must cover every element of its parameters

    def place(self, needed_index: int) -> Tensor:
        """Returns the engine's tensor into which to write new values for the slice `needed_blocks[needed_index]`."""

    def finish(self, module: str) -> None:
        """Tells the inference engine that a module has all its new weights, so that it can quantise or repack them."""


class Receiver:
    """Receives new weights from the trainer on one engine rank, and writes them into the rank's parameters.

    The weights arrive in rounds of bounded size. It loads one round while the next is in transit.
    """

    def __init__(self, connection: Connection, engine_rank: int, device: torch.device, into: WeightDestination) -> None:
        """Connects an inference engine rank to the trainer's ranks to receive weights, and blocks until they join.

        Raises RunError if this rank needs different weight slices from those that the transfer was planned for.
        """
        self._schedule, self._shard, self._into = connection.schedule, engine_rank % connection.shards, into
        if list(self._schedule.needed_blocks[self._shard]) != into.needed_blocks:
            raise RunError(f"engine rank {engine_rank} divides the model differently from the first replica's")
        receiver_class = RelayReceiver if connection.transport == "ipc" else _DirectReceiver
        self._incoming = receiver_class(connection, engine_rank, device)
        self._checksummer = Checksummer(self._schedule.largest_message, self._incoming.device)

    @torch.no_grad()
    def receive(self, only_changes: bool) -> int:
        """Receives the trainer's current weights into this engine rank, and returns the number of bytes received.

        With `only_changes`, modules that training does not change are skipped; the trainer must pass the same value.
        Raises RunError at the end if any of the data failed its checksum.
        """
        self._checksummer.next_refit()
        rounds = self._schedule.rounds(only_changes)
        incoming = [each.to_shard(self._shard) for each in rounds]
        checks = []
        for arrival, one_round in zip(self._incoming.arrivals(incoming), rounds, strict=True):
            for message, data in arrival:
                checks.append(self._checksummer.is_intact(message, data))
                self._load(message, data)
            for module in one_round.finishes:
                self._into.finish(module)

        messages = [message for each in incoming for message in each]
        for message, is_intact in zip(messages, torch.stack(checks).tolist() if checks else (), strict=True):
            if not is_intact:
                raise RunError(
                    f"in the refit, message {message.number}, which starts with {message.copies[0].block.tensor}, "
                    "arrived changed"
                )
        return sum(message.size for message in messages)

    def _load(self, message: Message, data: Tensor) -> None:
        """Copies each weight slice in a message from the trainer into the inference engine's parameters."""
        for copy, values in message.views(data, self._schedule.dtype):
            needed = self._into.needed_blocks[copy.needed_index].block
            self._into.place(copy.needed_index)[copy.block.within(needed)].copy_(values)


class _DirectReceiver:
    """Receives an inference engine rank's new weights directly from the trainer's ranks, over gloo or NCCL."""

    def __init__(self, connection: Connection, engine_rank: int, device: torch.device) -> None:
        self._connection, self._rank = connection, engine_rank
        self._transport = open_transport(connection, connection.trainer_ranks + engine_rank, device)
        self.device = self._transport.device

    def arrivals(self, rounds: Sequence[Sequence[Message]]) -> Iterator[_Arrival]:
        """Receives weights from the trainer, and yields each round (messages sent together) with the messages' bytes.

        The bytes stay valid only until the next round is requested.
        """
        buffers = double_buffer(rounds, self.device)
        return overlap_transfers(
            self._start_receiving(split_buffer(each, buffers[number % 2])) for number, each in enumerate(rounds)
        )

    def _start_receiving(self, arrival: _Arrival) -> tuple[Wait, _Arrival]:
        receives = []
        for message, data in arrival:
            receives.append(PeerMessage(self._connection.source_for(message, self._rank), message.number, data))
        return self._transport.receive(receives), arrival
