"""What travels in a refit: blocks side by side in one run of bytes, which ends with their checksum."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.transfer.blocks import Block

_ALIGNMENT = 16  # bytes
_ROW_WORDS = 128  # the checksum reads a message as a table of 64-bit words
_ROW_BYTES = 8 * _ROW_WORDS
_TRAILER_BYTES = _ALIGNMENT


@dataclass(frozen=True, slots=True)
class Copy:
    """A block, the one round it that a trainer rank holds, and the number of the want that it is part of."""

    block: Block
    held: Block
    want: int
    is_fp32: bool = False  # whatever the dtype of the refit


@dataclass(frozen=True, slots=True)
class Message:
    """From any one of some trainer ranks, which hold the same values, to one shard of every replica."""

    number: int
    sources: tuple[int, ...]
    shard: int
    copies: tuple[Copy, ...]
    size: int  # in bytes

    @classmethod
    def of(
        cls, number: int, sources: tuple[int, ...], shard: int, copies: Sequence[Copy], dtype: torch.dtype
    ) -> "Message":
        """Works out its size."""
        size = _rounded_up(sum(_room_for(copy, dtype) for copy in copies), _ROW_BYTES) + _TRAILER_BYTES
        return cls(number, sources, shard, tuple(copies), size)

    def views(self, data: Tensor, dtype: torch.dtype) -> Iterator[tuple[Copy, Tensor]]:
        """Each copy's values, within the message's bytes."""
        start = 0
        for copy in self.copies:
            room = _room_for(copy, dtype)
            values = data[start : start + room].view(_dtype_of(copy, dtype))
            yield copy, values[: copy.block.elements].view(copy.block.shape)
            start += room


def laid_out(messages: Sequence[Message], buffer: Tensor) -> list[tuple[Message, Tensor]]:
    """Each message with its own bytes of a buffer."""
    sizes = [message.size for message in messages]
    return list(zip(messages, buffer[: sum(sizes)].split(sizes) if sizes else (), strict=True))


def two_buffers(rounds: Sequence[Sequence[Message]], device: torch.device) -> Tensor:
    """[2, bytes]. One round's messages travel in one while the other is filled or emptied."""
    size = max((sum(message.size for message in messages) for messages in rounds), default=0)
    return torch.empty(2, max(size, _ALIGNMENT), dtype=torch.uint8, device=device)


class Checksummer:
    """Checksums that are worked out on the data's own device, so that neither side waits for it.

    One changes with any single word, when words move, and from one message or one refit to the next.
    """

    def __init__(self, largest_message: int, device: torch.device) -> None:
        generator = torch.Generator().manual_seed(0)
        weights = 2 * torch.randint(2**61, (_ROW_WORDS + largest_message // _ROW_BYTES,), generator=generator)
        weights[:_ROW_WORDS] += 1  # a word's two weights then have an odd sum, which no change can cancel
        self._by_column, self._by_row = weights.to(device).tensor_split([_ROW_WORDS])
        self._refit = 0

    def next_refit(self) -> None:
        """Both sides call it before each."""
        self._refit += 1

    def close(self, message: Message, data: Tensor) -> None:
        """Writes the checksum at the message's end."""
        self._trailer(data).copy_(self._checksum(message, data))

    def is_intact(self, message: Message, data: Tensor) -> Tensor:
        """A boolean on the data's device."""
        return self._trailer(data) == self._checksum(message, data)

    def _trailer(self, data: Tensor) -> Tensor:
        return data[-_TRAILER_BYTES:].view(torch.int64)[0]

    def _checksum(self, message: Message, data: Tensor) -> Tensor:
        table = data[:-_TRAILER_BYTES].view(torch.int64).view(-1, _ROW_WORDS)
        columns = (table.sum(0) * self._by_column).sum()
        rows = (table.sum(1) * self._by_row[: len(table)]).sum()
        return columns + rows + (self._refit << 32 | message.number)


def _dtype_of(copy: Copy, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if copy.is_fp32 else dtype


def _room_for(copy: Copy, dtype: torch.dtype) -> int:
    return _rounded_up(copy.block.elements * _dtype_of(copy, dtype).itemsize, _ALIGNMENT)


def _rounded_up(size: int, multiple: int) -> int:
    return math.ceil(size / multiple) * multiple
