"""Plans a weight refit: which trainer rank sends which tensor slices to which engine shard, and in what order.

The plan is made once and used for every refit. It is divided into rounds of bounded size, which limits the memory for
buffers. A round involves only the ranks that have a message in it, and all pipeline stages send in the same rounds.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

import torch

from nemo_ext.core.errors import RunError
from nemo_ext.transfer.blocks import Block, HeldBlocks, NeededBlock
from nemo_ext.transfer.messages import BlockCopy, Message


@dataclass(frozen=True)
class Round:
    """One round of a weight transfer from the trainer to the engines: the messages in transit at the same time."""

    messages: tuple[Message, ...]
    finishes: tuple[str, ...]  # the engine's modules that are complete on every shard after this round

    def to_shard(self, shard: int) -> list[Message]:
        """Returns this round's messages of weights for one shard of the inference engine, in the order of sending."""
        return [message for message in self.messages if message.shard == shard]


@dataclass(frozen=True)
class Schedule:
    """The plan for sending the trainer's weights to the inference engines, as rounds of messages.

    There are two lists of rounds. One sends every weight. The other is for engines that still have the frozen weights,
    and sends only what training changes.
    """

    needed_blocks: Sequence[Sequence[NeededBlock]]  # for each shard, the blocks that it needs
    dtype: torch.dtype  # in which the weights are sent
    whole: list[Round]  # the rounds that send every weight
    changes: list[Round]  # the rounds that send only the modules which training changes

    def rounds(self, only_changes: bool) -> list[Round]:
        """Returns the rounds of messages that send the engines all weights, or with `only_changes` the trained ones."""
        return self.changes if only_changes else self.whole

    @property
    def largest_message(self) -> int:
        """The size in bytes of the largest message of weights that a trainer rank sends to an inference engine."""
        return max(message.size for each in (*self.whole, *self.changes) for message in each.messages)


type _ByShard = dict[int, list[BlockCopy]]  # tensor slices, by the shard that receives them


@dataclass
class _Bucket:
    """Weight slices that one pipeline stage sends to the engines at once, with upper bounds on the traffic per rank."""

    copies: _ByShard = field(default_factory=lambda: defaultdict(list))
    sent: int = 0  # an upper bound on the elements that any one trainer rank sends
    received: int = 0  # an upper bound on the elements that any one engine rank receives

    def add(self, other: "_Bucket") -> None:
        for shard, copies in other.copies.items():
            self.copies[shard] += copies
        self.sent += other.sent
        self.received += other.received


def plan_refit(
    held: Sequence[HeldBlocks],
    needed_blocks: Sequence[Sequence[NeededBlock]],
    stages: int,
    dtype: torch.dtype,
    bucket_bytes: int,
    fp32_tensors: Collection[str] = (),
) -> Schedule:
    """Plans the messages that carry the trainer's weights to the shards of an inference engine.

    `held` gives the tensor slices (blocks) that each trainer rank holds, and `needed_blocks` those that each engine
    shard needs. `bucket_bytes` is the budget for what one rank has in transit at a time. Weights are sent in `dtype`,
    except those named in `fp32_tensors`. Raises RunError unless the held blocks cover every needed block exactly.
    """
    planner = _Planner(held, needed_blocks, stages, dtype, bucket_bytes, fp32_tensors)
    modules = {needed.module for own in needed_blocks for needed in own}
    changing_tensors = {block.tensor for own in held for block, changes in own.items() if changes}
    changing = {needed.module for own in needed_blocks for needed in own if needed.block.tensor in changing_tensors}
    whole = planner.rounds(modules)
    return Schedule(needed_blocks, dtype, whole, whole if changing == modules else planner.rounds(changing))


class _Planner:
    """Matches the weight slices that an inference engine's shards need with those that the trainer's ranks hold.

    It groups the slices into rounds of bounded size, which are sent one after another.
    """

    def __init__(
        self,
        held: Sequence[HeldBlocks],
        needed_blocks: Sequence[Sequence[NeededBlock]],
        stages: int,
        dtype: torch.dtype,
        bucket_bytes: int,
        fp32_tensors: Collection[str] = (),
    ) -> None:
        self._needed_blocks, self._dtype, self._stage_ranks = needed_blocks, dtype, len(held) // stages
        self._fp32_tensors = fp32_tensors
        self._most_sent = bucket_bytes // 2 // dtype.itemsize  # two rounds are in transit at a time
        self._most_received = self._most_sent // stages  # from each pipeline stage
        holders: dict[Block, list[int]] = defaultdict(list)
        for rank, blocks in enumerate(held):
            for block in blocks:
                holders[block].append(rank)
        self._sources = {block: tuple(ranks) for block, ranks in holders.items()}
        self._blocks: dict[str, list[Block]] = defaultdict(list)
        for block in holders:
            self._blocks[block.tensor].append(block)

    def rounds(self, modules: set[str]) -> list[Round]:
        """Plans the transfer of the given inference engine modules' weights, as rounds of messages sent together."""
        by_stage: dict[int, list[_Bucket]] = defaultdict(lambda: [_Bucket()])
        for tensor, copies in self._copies(modules).items():
            buckets = by_stage[self._sources[self._blocks[tensor][0]][0] // self._stage_ranks]
            for part in self._parts(copies):
                last = buckets[-1]
                is_full = last.sent + part.sent > self._most_sent or last.received + part.received > self._most_received
                if last.copies and is_full:
                    buckets.append(_Bucket())
                buckets[-1].add(part)

        numbers = itertools.count()
        rounds = [self._messages(buckets, numbers) for buckets in itertools.zip_longest(*by_stage.values())]
        last_round = {}
        for number, messages in enumerate(rounds):
            for message in messages:
                for copy in message.copies:
                    last_round[self._needed_blocks[message.shard][copy.needed_index].module] = number
        finishes = defaultdict(list)
        for module, number in last_round.items():
            finishes[number].append(module)
        return [Round(tuple(messages), tuple(finishes[number])) for number, messages in enumerate(rounds)]

    def _copies(self, modules: set[str]) -> dict[str, _ByShard]:
        """Returns the weight slices to send for these engine modules, by tensor name and then by receiving shard."""
        found: dict[str, _ByShard] = defaultdict(lambda: defaultdict(list))
        for shard, needed_blocks in enumerate(self._needed_blocks):
            for number, needed in enumerate(needed_blocks):
                if needed.module in modules:
                    found[needed.block.tensor][shard] += self._cover(needed.block, number)
        return found

    def _cover(self, needed: Block, number: int) -> list[BlockCopy]:
        """Returns the parts of the trainer ranks' weight slices that make up the slice `needed` of an engine shard.

        `number` is the index of `needed` among the slices that the shard needs.
        """
        copies = []
        for held in self._blocks[needed.tensor]:
            if block := needed.overlap(held):
                copies.append(BlockCopy(block, held, number, needed.tensor in self._fp32_tensors))
        if (count := sum(copy.block.elements for copy in copies)) != needed.elements:
            raise RunError(
                f"the trainer's ranks hold {count} of the {needed.elements} elements of {needed.tensor} "
                "that an engine needs"
            )
        return copies

    def _parts(self, tensor: _ByShard) -> list[_Bucket]:
        """Divides the slices of one weight tensor into groups that are each small enough to send to engines at once."""
        senders = {self._sources[copy.held] for copies in tensor.values() for copy in copies}
        limit = min(self._most_received, self._most_sent // math.ceil(len(tensor) / len(senders)))
        parts: dict[int, _Bucket] = defaultdict(_Bucket)
        for shard, copies in tensor.items():
            # Each shard starts with a different sender, so that all the senders are busy at once.
            copies = sorted(copies, key=lambda copy: self._sources[copy.held])
            first = shard * len(copies) // len(self._needed_blocks)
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

    def _messages(self, buckets: Sequence[_Bucket | None], numbers: "itertools.count[int]") -> list[Message]:
        """Groups weight slices that are sent at the same time into messages from the trainer to the engines.

        There is one message for each pair of a set of source ranks and a receiving shard.
        """
        by_pair: dict[tuple[tuple[int, ...], int], list[BlockCopy]] = defaultdict(list)
        for bucket in filter(None, buckets):
            for shard, copies in bucket.copies.items():
                for copy in copies:
                    by_pair[self._sources[copy.held], shard].append(copy)
        return [Message.of(next(numbers), *pair, copies, self._dtype) for pair, copies in by_pair.items()]
