"""Counts optimizer updates that were skipped for a non-finite gradient, and decides when a run has diverged."""

import logging
import math
from collections.abc import Sequence
from typing import Any

log = logging.getLogger(__name__)


class DivergenceTracker:
    """Tracks the updates that were skipped because their gradient was not finite, to detect a run that has diverged.

    A run has diverged after `limit` such updates in a row. The tracker also knows the last step whose weights are good,
    which is shown only when a later update gets a finite gradient from them.
    """

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.skipped = self.consecutive_skips = (
            0  # skipped updates: in the whole run, and since the last finite gradient
        )
        self.sound_step = 0  # the latest step whose weights are known to give a finite gradient

    def record(self, step: int, gradient_norms: Sequence[float]) -> None:
        """Records the gradient norm of each of a step's updates, and logs a warning at the first skip in a row."""
        for norm in gradient_norms:
            if math.isfinite(norm):
                self.consecutive_skips, self.sound_step = 0, step - 1
                continue
            self.skipped += 1
            self.consecutive_skips += 1
            if self.consecutive_skips == 1:
                log.warning(
                    "Step %d: the gradient is not finite, so the update was skipped. The run stops after %d in a row",
                    step,
                    self._limit,
                )

    def has_diverged(self, is_last_step: bool) -> bool:
        """Returns whether enough consecutive updates have been skipped to treat the run as diverged.

        At the run's last step two are enough, since no more updates will come to reach the limit.
        """
        return self.consecutive_skips >= (min(self._limit, 2) if is_last_step else self._limit)

    def state_dict(self) -> dict[str, Any]:
        """Returns the counts of skipped updates and the last good step, to be saved in a checkpoint."""
        return {
            "skipped_updates": self.skipped,
            "sound_step": self.sound_step,
            "skipped_in_a_row": self.consecutive_skips,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the counters from a checkpoint. An older checkpoint may have only `skipped_updates`."""
        self.skipped = state["skipped_updates"]
        self.sound_step, self.consecutive_skips = state.get("sound_step", 0), state.get("skipped_in_a_row", 0)
