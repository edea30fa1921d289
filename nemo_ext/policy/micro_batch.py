"""What the driver sends a rank for an update, and what comes back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch

from nemo_ext.algorithms.batch import TrainingItem
from nemo_ext.algorithms.losses import Targets
from nemo_ext.packing.tree import Pack


@dataclass(frozen=True)
class Distribution:
    """How logits become probabilities. RL trains exactly the distribution that was sampled from."""

    temperature: float = 1.0
    banned_ids: tuple[int, ...] = ()


@dataclass(frozen=True)
class MicroBatch:
    pack: Pack
    columns: dict[str, np.ndarray]  # the fields of Targets

    @classmethod
    def of(cls, pack: Pack, all_items: Sequence[TrainingItem]) -> Self:
        items = [all_items[member] for member in pack.members]
        columns = {
            "trajectory": np.arange(len(items)).repeat(pack.target_counts),
            "weight": np.array([item.token_weight for item in items], np.float32).repeat(pack.target_counts),
            "advantage": np.array([item.advantage for item in items], np.float32).repeat(pack.target_counts),
        }
        optional: dict[str, list] = {
            "old_logprobs": [item.old_logprobs for item in items],
            "reference_logprobs": [item.reference_logprobs for item in items],
            "sampler_logprobs": [item.trajectory.sampler_logprobs for item in items],
        }
        for name, arrays in optional.items():
            if any(array is not None for array in arrays):
                pairs = zip(arrays, pack.target_counts, strict=True)
                filled = [np.full(count, np.nan) if array is None else array for array, count in pairs]
                columns[name] = np.concatenate(filled, dtype=np.float32)
        if any(item.old_is_sampled for item in items):
            columns["old_is_sampled"] = np.array([item.old_is_sampled for item in items]).repeat(pack.target_counts)
        return cls(pack, columns)

    def targets(self, device: torch.device) -> Targets:
        return Targets(**{name: torch.tensor(column, device=device) for name, column in self.columns.items()})


@dataclass
class UpdateReport:
    """Sums over one rank's micro-batches. One rank of each data-parallel replica reports the loss."""

    expert_load: np.ndarray  # [layers, experts]: tokens that this rank routed
    grad_norm: float = 0.0
    loss: float = 0.0
    targets: int = 0
    token_sums: dict[str, float] = field(default_factory=dict)
