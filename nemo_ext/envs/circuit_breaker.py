"""Detects users' code that has stopped answering, so that a batch's calls need not each wait for their deadline.

Calls are judged in the order in which they started. Calls that hang finish last and together, so in the order of
finishing, a few hangs among thousands of sound calls would look like an outage.
"""

import time
from collections import deque
from collections.abc import Awaitable, Hashable
from dataclasses import dataclass

from nemo_ext.core.failures import Failure, Kind

# The breaker trips when this share of the last calls have failed, on several prompts, and none has succeeded for a
# while. Every answer to one prompt may hang code that otherwise works.
_CALLS, _SHARE, _PROMPTS, _SECONDS = 16, 0.9, 3, 30.0
_SLOW_FAILURES = (Kind.HANG, Kind.CRASH, Kind.OUTAGE)  # an exception is quick, so nothing is saved by skipping the call


@dataclass
class _Call:
    """A call that has started, and how it ended."""

    prompt: Hashable
    has_ended: bool = False
    has_failed: bool | None = None  # None if the call shows nothing, as when it was cancelled or met a quota


class CircuitBreaker:
    """Watches the calls of one piece of users' code, and refuses the waiting ones while nearly all calls fail.

    Only a call that was already waiting when the last failure came is refused. Later calls are made, as probes, so the
    breaker closes again as soon as the code works.
    """

    def __init__(self) -> None:
        self._unjudged: deque[_Call] = deque()  # from the oldest call that is still in flight
        self._recent: deque[_Call] = deque(maxlen=_CALLS)  # the calls before that one
        self._failing_since: float | None = None  # the start of the first call that failed after the last success
        self._last_failure: tuple[float, Failure] | None = None

    def refusal(self, queued_at: float) -> Failure | None:
        """Returns the failure for a call that has waited since `queued_at` and should not be made, or else None."""
        if self._failing_since is None or self._last_failure is None:
            return None
        failed_at, failure = self._last_failure
        failed = [call for call in self._recent if call.has_failed]
        is_down = len(failed) >= _SHARE * _CALLS and len({call.prompt for call in failed}) >= _PROMPTS
        if is_down and queued_at < failed_at and failed_at - self._failing_since >= _SECONDS:
            return Failure(Kind.OUTAGE, f"it was not called, since the calls before had all failed: {failure.reason}")
        return None

    async def watch[T](self, running: Awaitable[T], prompt: Hashable) -> T:
        """Awaits a call, records how it ends, and returns its outcome. `prompt` is None if it is not known."""
        self._unjudged.append(call := _Call(object() if prompt is None else prompt))
        started_at = time.monotonic()
        try:
            outcome = await running
            if isinstance(outcome, Failure) and outcome.kind in _SLOW_FAILURES:
                call.has_failed, self._last_failure = True, (time.monotonic(), outcome)
                self._failing_since = self._failing_since or started_at
            elif not (isinstance(outcome, Failure) and outcome.kind is Kind.QUOTA):
                call.has_failed, self._failing_since = False, None
            return outcome
        finally:
            call.has_ended = True
            while self._unjudged and self._unjudged[0].has_ended:
                if (ended := self._unjudged.popleft()).has_failed is not None:
                    self._recent.append(ended)
