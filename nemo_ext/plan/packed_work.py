"""Counts the work in the micro-batches into which the trainer would divide a synthetic mini-batch.

The trainer's own planner divides the answers. Their FLOPs then follow from their lengths, so no pack is built.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from nemo_ext.models.flops import FlopCounter, ForwardFlops
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.planner import Planner
from nemo_ext.packing.tree import Branch, sort_into_branches
from nemo_ext.plan.workload import Workload, plain_positions


@dataclass(frozen=True)
class PackSizes:
    """The sizes of several micro-batches, on which their cost depends. Each array has an entry for each of them."""

    tokens: np.ndarray
    pairs: np.ndarray  # of a query and a key: each token is paired with itself and with those before it
    targets: np.ndarray
    prompts: np.ndarray  # how many prompts, each with its images, are computed


@lru_cache(maxsize=8)
def prompt_flops(model: Pretrained, workload: Workload) -> ForwardFlops:
    """Returns the FLOPs of a forward pass over one prompt and its images, with one target."""
    [[prompt]] = Planner(plain_positions, workload.prompt_tokens + 1).plan([workload.one_prompt()], [0])
    return FlopCounter(model, frozen=(), caches_tower_output=False).forward(prompt)


@lru_cache(maxsize=256)
def pack_sizes(workload: Workload, planner: Planner) -> PackSizes:
    """Divides one mini-batch into micro-batches, and returns their sizes, the largest first.

    Each run of `planner.ranks` of them is computed at the same time, one on each data-parallel rank.
    """
    branches, groups = _sorted_mini_batch(workload, planner.share)
    sizes = [_size_of(own, groups, workload, planner.share) for own in planner.quickest_bins(branches, groups)]
    return PackSizes(*np.array(sorted(sizes, reverse=True), float).T)


def even_pack_sizes(workload: Workload, share: bool, counts: np.ndarray) -> PackSizes:
    """Returns, for each of `counts`, the size of a micro-batch if a mini-batch were cut into so many equal parts.

    No prompt is repeated, so real micro-batches are never better.
    """
    return PackSizes(*(total / counts for total in _whole_size(workload, share)))


@lru_cache(maxsize=8)
def _whole_size(workload: Workload, share: bool) -> tuple[float, ...]:
    return _size_of(*_sorted_mini_batch(workload, share), workload, share)


@lru_cache(maxsize=2)
def _sorted_mini_batch(workload: Workload, share: bool) -> tuple[list[Branch], list[int]]:
    trajectories, groups = workload.mini_batch()
    return sort_into_branches(dict(enumerate(trajectories)), share), groups


def _size_of(branches: list[Branch], groups: list[int], workload: Workload, share: bool) -> tuple[float, ...]:
    """Returns the fields of `PackSizes` for the one micro-batch that holds `branches`."""
    prompt = workload.prompt_tokens
    prompts = len({groups[branch.member] for branch in branches}) if share else len(branches)
    answers = [branch.length - prompt for branch in branches]  # without the last token, which predicts nothing
    pairs = prompts * prompt * (prompt + 1) / 2 + sum(each * (prompt + (each + 1) / 2) for each in answers)
    return prompts * prompt + sum(answers), pairs, sum(answers) + len(answers), prompts
