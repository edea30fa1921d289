"""The last look at a batch of the policy's own answers, before it is trained on."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nemo_ext.config.rollout import Rollout
from nemo_ext.core.token_columns import WEIGHT_VERSIONS
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.rollout.agreement import require_the_same_model, unify_prompt_routes
from nemo_ext.rollout.saved_rollouts import save_rollouts
from nemo_ext.rollout.source import Batch
from nemo_ext.trainer.trainer import Trainer


class Review:
    """Measures staleness, saves the groups if asked, and checks once that engine and trainer run the same model."""

    def __init__(self, trainer: Trainer, settings: Rollout, dtype: str, run_folder: Path) -> None:
        self._trainer, self._settings, self._dtype, self._run_folder = trainer, settings, dtype, run_folder
        self.has_checked_the_gap = False

    def __call__(self, step: int, batch: Batch, probes: Sequence[TrajectoryGroup]) -> None:
        """The trainer must have its GPUs. The probes are fresh answers for the check, which are not trained on."""
        if self._settings.replay_routes:
            batch.metrics["moe/route_disagreements"] = sum(map(unify_prompt_routes, batch.groups))
        if self._settings.save:
            save_rollouts(
                self._run_folder / "rollouts" / f"step-{step:06}.jsonl", batch.groups, self._trainer.algorithm
            )

        ages = [step - 1 - _weight_versions(group) for group in batch.groups]
        batch.metrics["train/staleness"] = float(np.concatenate(ages).mean())
        batch.metrics["train/staleness_max"] = int(max(own.max() for own in ages))
        fresh = [group for group, own in zip(batch.groups, ages, strict=True) if not own.any()]
        fresh += probes
        if fresh and not self.has_checked_the_gap:
            require_the_same_model(fresh, self._trainer, self._settings.max_logprob_gap, self._dtype)
            self.has_checked_the_gap = True


def _weight_versions(group: TrajectoryGroup) -> np.ndarray:
    return np.concatenate([trajectory.columns[WEIGHT_VERSIONS] for trajectory in group.trajectories])
