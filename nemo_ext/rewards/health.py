"""Notices rewards that mostly fail, or that never vary."""

import logging
from collections.abc import Sequence

import numpy as np

from nemo_ext.errors import UserError

log = logging.getLogger(__name__)

_PATIENCE = 5  # batches


class RewardHealth:
    def __init__(self, names: Sequence[str]) -> None:
        self._seen: dict[str, set[float]] = {name: set() for name in names}
        self._batches = 0

    def check(self, values: np.ndarray, failures: Sequence[str]) -> None:
        """`values` is [answers, functions]."""
        failed = int(np.isnan(values).any(1).sum())
        if 2 * failed > len(values):
            raise UserError(f"rewards failed on {failed} of {len(values)} answers; for one, {failures[0]}")
        if failed:
            log.warning("%d answers have no reward and are left out; for one, %s", failed, failures[0])
        self._batches += 1
        if self._batches > _PATIENCE:
            return
        for (name, seen), column in zip(self._seen.items(), values.T, strict=True):
            seen.update(column[~np.isnan(column)].tolist())
            if self._batches == _PATIENCE and len(seen) == 1:
                log.warning("The reward %s has been %g for every answer so far, so it teaches nothing", name, *seen)
