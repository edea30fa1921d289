"""Tells an update that was skipped from a run that has diverged."""

import logging
import math
from collections.abc import Sequence
from typing import Any

log = logging.getLogger(__name__)


class Divergence:
    """A step's weights are known to be sound only once a later update has had a finite gradient from them."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self.skipped = self.in_a_row = 0
        self.sound_step = 0  # the latest whose weights are known to be sound

    def record(self, step: int, gradient_norms: Sequence[float]) -> None:
        """One step's updates."""
        for norm in gradient_norms:
            if math.isfinite(norm):
                self.in_a_row, self.sound_step = 0, step - 1
                continue
            self.skipped += 1
            self.in_a_row += 1
            if self.in_a_row == 1:
                log.warning(
                    "Step %d: the gradient is not finite, so the update was skipped. The run stops after %d in a row",
                    step,
                    self._limit,
                )

    def has_diverged(self, is_last_step: bool) -> bool:
        """At the end there is no time to wait for the limit, and two in a row are no accident."""
        return self.in_a_row >= (min(self._limit, 2) if is_last_step else self._limit)

    def state_dict(self) -> dict[str, Any]:
        """For the checkpoint."""
        return {"skipped_updates": self.skipped, "sound_step": self.sound_step, "skipped_in_a_row": self.in_a_row}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """From a checkpoint, which may be older than all but the first key."""
        self.skipped = state["skipped_updates"]
        self.sound_step, self.in_a_row = state.get("sound_step", 0), state.get("skipped_in_a_row", 0)
