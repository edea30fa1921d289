"""Plans a refit once: which rank sends which blocks to which, in rounds of bounded size.

A round concerns only the ranks that have a message in it, and every pipeline stage sends in the same rounds.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch

from nemo_ext.core.errors import RunError
from nemo_ext.transfer.blocks import Block, Held, NeededBlock
from nemo_ext.transfer.messages import Copy, Message


@dataclass(frozen=True)
class Round:
    """Messages that travel at the same time."""

    messages: tuple[Message, ...]
    finishes: tuple[str, ...]  # the engine's modules that are whole after it, on every shard

    def to_shard(self, shard: int) -> list[Message]:
        """In the order in which they are sent."""
        return [message for message in self.messages if message.shard == shard]


@dataclass(frozen=True)
class Schedule:
    """The rounds of a refit of everything, and of one for engines that still have the weights which never change."""

    wants: Sequence[Sequence[NeededBlock]]  # by shard
    dtype: torch.dtype
    whole: list[Round]
    changes: list[Round]

    def rounds(self, only_changes: bool) -> list[Round]:
        """Those of one kind of refit."""
        return self.changes if only_changes else self.whole

    @property
    def largest_message(self) -> int:
        """In bytes."""
        return max(message.size for each in (*self.whole, *self.changes) for message in each.messages)


type _ByShard = dict[int, list[Copy]]


@dataclass
class _Load:
    """Copies that travel together, with bounds on the elements that one rank sends and that one receives."""

    copies: _ByShard = field(default_factory=lambda: defaultdict(list))
    sent: int = 0
    received: int = 0

    def add(self, other: "_Load") -> None:
        for shard, copies in other.copies.items():
            self.copies[shard] += copies
        self.sent += other.sent
        self.received += other.received


def plan_refit(
    held: Sequence[Held],
    wants: Sequence[Sequence[NeededBlock]],
    stages: int,
    dtype: torch.dtype,
    bucket_bytes: int,
    fp32_tensors: Collection[str] = (),
) -> Schedule:
    """`held` is by trainer rank, and `wants` by shard. Raises RunError unless the one covers the other exactly."""
    planner = _Planner(held, wants, stages, dtype, bucket_bytes, fp32_tensors)
    modules = {want.module for own in wants for want in own}
    changing_tensors = {block.tensor for own in held for block, changes in own.items() if changes}
    changing = {want.module for own in wants for want in own if want.block.tensor in changing_tensors}
    whole = planner.rounds(modules)
    return Schedule(wants, dtype, whole, whole if changing == modules else planner.rounds(changing))


class _Planner:
    def __init__(
        self,
        held: Sequence[Held],
        wants: Sequence[Sequence[NeededBlock]],
        stages: int,
        dtype: torch.dtype,
        bucket_bytes: int,
        fp32_tensors: Collection[str] = (),
    ) -> None:
        self._wants, self._dtype, self._stage_ranks = wants, dtype, len(held) // stages
        self._fp32_tensors = fp32_tensors
        self._most_sent = bucket_bytes // 2 // dtype.itemsize  # two rounds are in transit at a time
        self._most_received = self._most_sent // stages  # from each stage
        holders: dict[Block, list[int]] = defaultdict(list)
        for rank, blocks in enumerate(held):
            for block in blocks:
                holders[block].append(rank)
        self._sources = {block: tuple(ranks) for block, ranks in holders.items()}
        self._blocks: dict[str, list[Block]] = defaultdict(list)
        for block in holders:
            self._blocks[block.tensor].append(block)

    def rounds(self, modules: set[str]) -> list[Round]:
        by_stage: dict[int, list[_Load]] = defaultdict(lambda: [_Load()])
        for tensor, copies in self._copies(modules).items():
            loads = by_stage[self._sources[self._blocks[tensor][0]][0] // self._stage_ranks]
            for part in self._parts(copies):
                last = loads[-1]
                is_full = last.sent + part.sent > self._most_sent or last.received + part.received > self._most_received
                if last.copies and is_full:
                    loads.append(_Load())
                loads[-1].add(part)

        numbers = itertools.count()
        rounds = [self._messages(loads, numbers) for loads in itertools.zip_longest(*by_stage.values())]
        last_round = {}
        for number, messages in enumerate(rounds):
            for message in messages:
                for copy in message.copies:
                    last_round[self._wants[message.shard][copy.want].module] = number
        finishes = defaultdict(list)
        for module, number in last_round.items():
            finishes[number].append(module)
        return [Round(tuple(messages), tuple(finishes[number])) for number, messages in enumerate(rounds)]

    def _copies(self, modules: set[str]) -> dict[str, _ByShard]:
        """By tensor."""
        found: dict[str, _ByShard] = defaultdict(lambda: defaultdict(list))
        for shard, wants in enumerate(self._wants):
            for number, want in enumerate(wants):
                if want.module in modules:
                    found[want.block.tensor][shard] += self._cover(want.block, number)
        return found

    def _cover(self, wanted: Block, number: int) -> list[Copy]:
        copies = []
        for held in self._blocks[wanted.tensor]:
            if block := wanted.overlap(held):
                copies.append(Copy(block, held, number, wanted.tensor in self._fp32_tensors))
        if (count := sum(copy.block.elements for copy in copies)) != wanted.elements:
            raise RunError(
                f"the trainer's ranks hold {count} of the {wanted.elements} elements of {wanted.tensor} "
                "that an engine needs"
            )
        return copies

    def _parts(self, tensor: _ByShard) -> list[_Load]:
        """Divides one tensor's copies into loads that each fit in a round."""
        senders = {self._sources[copy.held] for copies in tensor.values() for copy in copies}
        limit = min(self._most_received, self._most_sent // math.ceil(len(tensor) / len(senders)))
        parts: dict[int, _Load] = defaultdict(_Load)
        for shard, copies in tensor.items():
            # Each shard begins with another sender, so that all of them are busy at once.
            copies = sorted(copies, key=lambda copy: self._sources[copy.held])
            first = shard * len(copies) // len(self._wants)
            number, used = 0, 0
            for copy in copies[first:] + copies[:first]:
                for block in copy.block.split(limit):
                    if used and used + block.elements > limit:
                        number, used = number + 1, 0
                    used += block.elements
                    parts[number].copies[shard].append(replace(copy, block=block))
                    parts[number].received = max(parts[number].received, used)
        for part in parts.values():
            by_sender: Counter[tuple[int, ...]] = Counter()
            for copy in itertools.chain(*part.copies.values()):
                by_sender[self._sources[copy.held]] += copy.block.elements
            part.sent = max(by_sender.values())
        return list(parts.values())

    def _messages(self, loads: Sequence[_Load | None], numbers: "itertools.count[int]") -> list[Message]:
        """One for each pair of a sender and a shard."""
        by_pair: dict[tuple[tuple[int, ...], int], list[Copy]] = defaultdict(list)
        for load in filter(None, loads):
            for shard, copies in load.copies.items():
                for copy in copies:
                    by_pair[self._sources[copy.held], shard].append(copy)
        return [Message.of(next(numbers), *pair, copies, self._dtype) for pair, copies in by_pair.items()]
