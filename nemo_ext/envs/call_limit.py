"""Limits how many calls of users' code run at once, and lowers that limit while they are too many for it.

Too many calls fail in two ways that are not the policy's fault. They queue inside the code, or at its server, until
they pass their deadline. Or each uses up part of a quota, and none gets enough to finish.
"""

import math
import time
from dataclasses import dataclass

from nemo_ext.system.coroutines import PrioritySemaphore

_REDUCTION = 4  # the factor by which the limit falls
_FEW = 4  # this many calls at once cannot be blamed for a timeout
# A call that takes more than the first share of its timeout may have queued. One under the second has time to spare.
_SLOW, _QUICK = 0.5, 0.25


@dataclass(frozen=True)
class Admission:
    """One call's place under a `CallLimit`."""

    at: float  # the `time.monotonic` time at which the call started
    running: int  # the number of calls in flight then


class CallLimit:
    """An adaptive limit of at most `most` concurrent calls, which grows back by one with each quick success.

    `timeout` is the calls' deadline in seconds, if they may be repeated after passing it.
    """

    def __init__(self, most: int, timeout: float | None = None) -> None:
        self.slots, self._most, self._timeout = PrioritySemaphore(most), most, timeout
        self._quickest = math.inf  # the seconds of the quickest success, which shows how long a call takes alone
        self._success_at = self._slow_success_at = self._lowered_at = -math.inf

    def admit(self) -> Admission:
        """Records that a call which holds one of `slots` starts now."""
        return Admission(time.monotonic(), self.slots.held)

    def succeeded(self, call: Admission) -> None:
        """Records a call's success."""
        self._success_at = time.monotonic()
        seconds, timeout = self._success_at - call.at, self._timeout or math.inf
        self._quickest = min(self._quickest, seconds)
        if seconds > max(_SLOW * timeout, 2 * self._quickest):
            self._slow_success_at = self._success_at
        elif seconds <= max(_QUICK * timeout, 2 * self._quickest):
            self.slots.resize(min(self.slots.limit + 1, self._most))

    def may_have_queued(self, call: Admission) -> bool:
        """Whether a call that has just timed out may only have waited for the others, and should be repeated.

        A call that truly hangs does so while those beside it succeed in their usual time.
        """
        is_healthy = self._slow_success_at < call.at < self._success_at
        return self._timeout is not None and max(call.running, self.slots.held) > _FEW and not is_healthy

    def lower(self, call: Admission) -> None:
        """Lowers the limit after a call has timed out or met a quota, once for all the calls that were beside it."""
        if call.at > self._lowered_at:
            self._lowered_at = time.monotonic()
            crowd = min(max(call.running, self.slots.held), self.slots.limit)
            self.slots.resize(max(crowd // _REDUCTION, 1))
