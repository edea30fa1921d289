"""Fills micro-batches to a token budget and deals the same number to every data-parallel rank."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from nemo_ext.config.layout import Layout
from nemo_ext.config.train import Train
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.packing.context import row_multiple
from nemo_ext.packing.tree import Branch, Pack, PositionFunction, build_pack, sort_into_branches

type Tree = list[Branch]

# An assumption: what launching a pack's kernels costs a rank, as the time of so many of its tokens.
_PACK_OVERHEAD_TOKENS = 128
_SMALLER = 0.8  # each budget that is tried, over the one before


@dataclass(frozen=True)
class Planner:
    """Turns trajectories into packs. With `share`, a common prefix stands once in a pack."""

    positions_of: PositionFunction
    token_budget: int
    share: bool = True
    ranks: int = 1
    multiple: int = 1  # sequence and context parallelism cut the row into this many equal parts
    stages: int = 1
    virtual: int = 1  # chunks on each stage
    overhead: int = 0  # the fixed cost of a pack, in tokens
    keeps_groups: bool = False  # in one pack, even above the budget, for a loss that needs them whole

    @classmethod
    def for_trainer(cls, positions_of: PositionFunction, train: Train, layout: Layout) -> Self:
        """The one that a trainer with these settings uses."""
        return cls(
            positions_of,
            train.micro_batch_tokens,
            share=train.share_prefix,
            ranks=layout.data,
            multiple=row_multiple(layout.tensor, layout.context, train.fp8),
            stages=layout.pipeline,
            virtual=layout.virtual,
            overhead=_PACK_OVERHEAD_TOKENS * layout.tensor * layout.context,
        )

    def plan(self, trajectories: Sequence[Trajectory], groups: Sequence[int]) -> list[list[Pack]]:
        """Each rank's micro-batches. `groups` says which trajectories answer the same prompt."""
        branches = sort_into_branches(dict(enumerate(trajectories)), self.share)
        packs = [self._pack(own) for own in self._quickest_bins(branches, groups)]
        packs.sort(key=lambda pack: len(pack.token_ids), reverse=True)
        by_rank: list[list[Pack]] = [[] for _ in range(self.ranks)]
        # Ranks meet in every MoE layer, so packs of like size run together, the largest on the idlest rank.
        for start in range(0, len(packs), self.ranks):
            by_rank.sort(key=lambda held: sum(len(pack.token_ids) for pack in held))
            for held, pack in zip(by_rank, packs[start : start + self.ranks], strict=True):
                held.append(pack)
        return by_rank

    @property
    def _bins_at_a_time(self) -> int:
        """With virtual stages, Megatron sends packs down the pipeline in runs of one for each stage."""
        return self.ranks * (self.stages if self.virtual > 1 else 1)

    @property
    def _fewest_bins(self) -> int:
        """With only one such run, Megatron's stages fall out of step in telling each other their shapes, and hang."""
        return self._bins_at_a_time * (2 if self.virtual > 1 else 1)

    def _quickest_bins(self, branches: list[Branch], groups: Sequence[int]) -> list[list[Branch]]:
        """Smaller packs fill and drain a pipeline sooner, but repeat more prompts and each cost some time."""
        best_bins, best_cost = self._bins(branches, groups)
        budget, longest = self.token_budget, max((branch.length for branch in branches), default=self.token_budget)
        while self.stages > 1 and budget > longest:
            budget = max(int(budget * _SMALLER), longest)
            bins, cost = replace(self, token_budget=budget)._bins(branches, groups)
            if cost < best_cost:
                best_bins, best_cost = bins, cost
        return best_bins

    def _bins(self, branches: list[Branch], groups: Sequence[int]) -> tuple[list[list[Branch]], float]:
        """At this budget, with the time that they would take, in tokens."""
        bins, sizes = self._fill(self._cut(branches, groups))
        sizes.sort(reverse=True)
        rounds = [size + self.overhead for size in sizes[:: self.ranks]]  # each as long as its largest pack
        return bins, sum(rounds) + rounds[0] * (self.stages - 1) / self.virtual

    def _cut(self, branches: list[Branch], groups: Sequence[int]) -> list[Tree]:
        """Runs of branches worth keeping together. One that outgrows the budget starts again from its prompt."""
        if self.keeps_groups:
            members: dict[int, dict[int, Trajectory]] = defaultdict(dict)
            for branch in branches:
                members[groups[branch.member]][branch.member] = branch.trajectory
            return [sort_into_branches(own, self.share) for own in members.values()]
        trees: list[Tree] = []
        size = 0
        for branch in branches:
            size += branch.length - branch.shared
            if trees and size <= self.token_budget and _belongs_with(branch, trees[-1][-1], groups):
                trees[-1].append(branch)
            else:
                trees.append([branch])
                size = branch.length
        # Repeating a prompt on a rank that would stand idle costs no time.
        while len(trees) < self._fewest_bins and (divisible := [tree for tree in trees if len(tree) > 1]):
            largest = max(divisible, key=_size)
            trees.append(largest[len(largest) // 2 :])
            del largest[len(largest) // 2 :]
        return trees

    def _fill(self, trees: list[Tree]) -> tuple[list[list[Branch]], list[int]]:
        """Largest tree first into the emptiest bin, with more rounds of bins until all fit. Also gives their sizes."""
        sized = sorted(((_size(tree), tree) for tree in trees), key=lambda pair: pair[0], reverse=True)
        needed = sum(min(size, self.token_budget) for size, _ in sized)
        rounds = math.ceil(max(needed / self.token_budget, self._fewest_bins) / self._bins_at_a_time)
        while True:
            bins: list[list[Branch]] = [[] for _ in range(rounds * self._bins_at_a_time)]
            loads = [(0, index) for index in range(len(bins))]
            for size, tree in sized:
                load, index = loads[0]
                if load and load + size > self.token_budget:
                    break
                bins[index] += tree
                heapq.heapreplace(loads, (load + size, index))
            else:
                return bins, [load for load, _ in loads]
            rounds += 1 + rounds // 50

    def _pack(self, branches: list[Branch]) -> Pack:
        # Sorted again, trees that landed together also share their system prompt.
        branches = sort_into_branches({branch.member: branch.trajectory for branch in branches}, self.share)
        return build_pack(branches, self.positions_of, self.share, self.multiple)


def _belongs_with(branch: Branch, previous: Branch, groups: Sequence[int]) -> bool:
    if not branch.shared:
        return False
    images = branch.trajectory.images
    shares_an_image = bool(images) and images[0].start < branch.shared
    return shares_an_image or groups[branch.member] == groups[previous.member]


def _size(tree: Tree) -> int:
    return tree[0].length + sum(branch.length - branch.shared for branch in tree[1:])
