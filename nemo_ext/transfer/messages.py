"""The format of the messages that carry new weights from the trainer to the inference engines, in a refit.

A message is a byte buffer of tensor slices, followed by a checksum.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.transfer.blocks import Block

_ALIGNMENT = 16  # bytes
_ROW_WORDS = 128  # the checksum reads a message as a table with this many 64-bit words in a row
_ROW_BYTES = 8 * _ROW_WORDS
_TRAILER_BYTES = _ALIGNMENT  # the end of a message, which holds its checksum


@dataclass(frozen=True, slots=True)
class BlockCopy:
    """One slice of a weight tensor to send from the trainer to an inference engine, with its place on each side."""

    block: Block  # the slice to send
    held: Block  # the trainer rank's block that contains the slice
    needed_index: int  # the index, among the receiving shard's needed blocks, of the one that contains the slice
    is_fp32: bool = False  # whether it is sent in fp32, whatever the refit's dtype


@dataclass(frozen=True, slots=True)
class Message:
    """Describes one message of weights: the tensor slices that a trainer rank sends together to an inference engine.

    The message is for one shard of the engine, and goes to that shard in every replica. This object gives only the
    layout. The bytes are in a separate buffer.
    """

    number: int  # unique within a refit; also the tag of the point-to-point send
    sources: tuple[int, ...]  # the trainer ranks that hold these values, any of which can send them
    shard: int  # the receiving rank's index within its replica
    copies: tuple[BlockCopy, ...]  # the slices, in the order in which they are packed
    size: int  # in bytes, with the padding and the checksum

    @classmethod
    def of(
        cls, number: int, sources: tuple[int, ...], shard: int, copies: Sequence[BlockCopy], dtype: torch.dtype
    ) -> "Message":
        """Describes a message that carries weights from the trainer to an inference engine, and computes its size.

        `copies` are the tensor slices to send. Any of the trainer ranks `sources` can send them to the engine's rank
        `shard`.
        """
        size = _rounded_up(sum(_aligned_bytes(copy, dtype) for copy in copies), _ROW_BYTES) + _TRAILER_BYTES
        return cls(number, sources, shard, tuple(copies), size)

    def views(self, data: Tensor, dtype: torch.dtype) -> Iterator[tuple[BlockCopy, Tensor]]:
        """Yields each weight slice that this message carries to an engine, with a typed view of it in `data`.

        `data` holds the message's bytes. Each view has its slice's shape.
        """
        start = 0
        for copy in self.copies:
            size = _aligned_bytes(copy, dtype)
            values = data[start : start + size].view(_dtype_of(copy, dtype))
            yield copy, values[: copy.block.elements].view(copy.block.shape)
            start += size


def split_buffer(messages: Sequence[Message], buffer: Tensor) -> list[tuple[Message, Tensor]]:
    """Lays messages of weights end to end in a byte buffer, and returns each with the view of its bytes."""
    sizes = [message.size for message in messages]
    return list(zip(messages, buffer[: sum(sizes)].split(sizes) if sizes else (), strict=True))


def double_buffer(rounds: Sequence[Sequence[Message]], device: torch.device) -> Tensor:
    """Allocates two byte buffers for sending or receiving weights, as a [2, bytes] tensor.

    Each is large enough for any one round, which is a set of messages that travel at the same time. The rounds
    alternate between them, so that one buffer is in transit while the other is being packed or unpacked.
    """
    size = max((sum(message.size for message in messages) for messages in rounds), default=0)
    return torch.empty(2, max(size, _ALIGNMENT), dtype=torch.uint8, device=device)


class Checksummer:
    """Writes and verifies the checksum that ends each message of weights from the trainer to an inference engine.

    Checksums are computed on the data's own device, so neither side has to wait for its GPU. A checksum changes when
    any single 64-bit word changes, and when words move. It also depends on the numbers of the message and of the weight
    transfer, so a stale or misdirected message fails.
    """

    def __init__(self, largest_message: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        weights = 2 * torch.randint(2**61, (_ROW_WORDS + largest_message // _ROW_BYTES,), generator=generator)
        # Column weights are odd and row weights even. A word's total weight is then odd, so no change to that word
        # alone can vanish modulo 2**64.
        weights[:_ROW_WORDS] += 1
        self._by_column, self._by_row = weights.to(device).tensor_split([_ROW_WORDS])
        self._refit = 0

    def next_refit(self) -> None:
        """Advances the count of weight transfers that is part of every checksum. Both sides call it before each one."""
        self._refit += 1

    def close(self, message: Message, data: Tensor) -> None:
        """Computes the checksum of an outgoing message of weights, and writes it at the end of its bytes `data`."""
        self._trailer(data).copy_(self._checksum(message, data))

    def is_intact(self, message: Message, data: Tensor) -> Tensor:
        """Returns whether a received message of weights matches its checksum, as a boolean tensor on its device."""
        return self._trailer(data) == self._checksum(message, data)

    def _trailer(self, data: Tensor) -> Tensor:
        return data[-_TRAILER_BYTES:].view(torch.int64)[0]

    def _checksum(self, message: Message, data: Tensor) -> Tensor:
        table = data[:-_TRAILER_BYTES].view(torch.int64).view(-1, _ROW_WORDS)
        columns = (table.sum(0) * self._by_column).sum()
        rows = (table.sum(1) * self._by_row[: len(table)]).sum()
        return columns + rows + (self._refit << 32 | message.number)


def _dtype_of(copy: BlockCopy, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if copy.is_fp32 else dtype


def _aligned_bytes(copy: BlockCopy, dtype: torch.dtype) -> int:
    """Returns the bytes that a weight slice takes up in the buffer that is sent, including padding for alignment."""
    return _rounded_up(copy.block.elements * _dtype_of(copy, dtype).itemsize, _ALIGNMENT)


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
