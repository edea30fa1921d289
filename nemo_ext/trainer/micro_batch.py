"""What the driver sends a rank for an update, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from nemo_ext.algorithms.batch import TrainingItem
from nemo_ext.algorithms.losses import Targets
from nemo_ext.core.token_columns import ANSWER_INDEX
from nemo_ext.packing.tree import Pack


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. RL trains exactly the distribution that was sampled from."""

    temperature: float = 1.0
    banned_ids: tuple[int, ...] = ()
    top_k: int = 0  # likeliest tokens to report beside each target, for a teacher


@dataclass(frozen=True)
class MicroBatch:
    """A pack, with its targets' columns in the pack's order."""

    pack: Pack
    columns: dict[str, np.ndarray]

    @classmethod
    def of(cls, pack: Pack, all_items: Sequence[TrainingItem]) -> Self:
        """Carries every column that an item has, whatever it means."""
        items = [all_items[member] for member in pack.members]
        columns = {ANSWER_INDEX: np.arange(len(items)).repeat(pack.target_counts)}
        # A pack that is all padding needs the columns too.
        for item in items or all_items[:1]:
            for name, values in item.columns.items():
                if name not in columns:
                    columns[name] = _joined(name, values, items)
        return cls(pack, columns)

    def targets(self, device: torch.device) -> Targets:
        """The columns as tensors."""
        return {name: torch.tensor(column, device=device) for name, column in self.columns.items()}


def _joined(name: str, like: np.ndarray, items: Sequence[TrainingItem]) -> np.ndarray:
    """Floats become fp32. An item without the column gets NaN for those, and 0 or false for other kinds."""
    dtype, each = like.dtype, like.shape[1:]
    is_float = dtype.kind == "f"
    parts = [np.empty((0, *each), dtype)]
    for item in items:
        if name in item.columns:
            parts.append(item.columns[name])
        else:
            parts.append(np.full((item.trajectory.target_count, *each), np.nan if is_float else 0, dtype))
    return np.concatenate(parts, dtype=np.float32 if is_float else dtype)


@dataclass
class UpdateReport:
    """Sums over one rank's micro-batches. One rank of each data-parallel replica reports the loss."""

    expert_load: np.ndarray  # [layers, experts]: tokens that this rank routed
    grad_norm: float = 0.0
    loss: float = 0.0
    targets: int = 0
    token_sums: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TargetScores:
    """What a forward pass without a gradient returns, with a row for each target of a pack or of one trajectory."""

    logprobs: np.ndarray  # [targets]
    top_logprobs: np.ndarray | None = None  # [targets, top_k], if the `Distribution` has a `top_k`
    top_ids: np.ndarray | None = None  # [targets, top_k]

    def split(self, counts: np.ndarray) -> list["TargetScores"]:
        """Splits a pack's scores into those of its trajectories, which have these numbers of targets."""
        fields = [each for each in (self.logprobs, self.top_logprobs, self.top_ids) if each is not None]
        parts = (np.split(each.copy(), counts.cumsum())[:-1] for each in fields)  # a received array is read-only
        return [TargetScores(*own) for own in zip(*parts, strict=True)]
