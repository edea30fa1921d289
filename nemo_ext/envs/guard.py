"""Decides when each call of a user's reward, tool, environment or agent may start. All four kinds go through it.

The guard limits the calls that run at once, pauses them all when one meets a quota, and stops waiting for code that
has stopped answering. It runs in the driver, so that those decisions hold for every process that hosts the code.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import replace

from nemo_ext.core.failures import Failure, Kind
from nemo_ext.envs.call_limit import CallLimit
from nemo_ext.envs.circuit_breaker import CircuitBreaker

log = logging.getLogger(__name__)

_LEAST_PAUSE, _FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 1.0, 60.0  # seconds; the last two apply if the service names none
_MOST_QUOTA_SECONDS = 3600  # a quota that lets no call through for this long is an outage
_MOST_REPEATS = 4  # of a call that timed out among too many others; each repeat is among a quarter as many
_CROWDED_OUT = Failure(Kind.QUOTA, "too many calls ran at once")


class CallGuard:
    """Runs the calls of one reward function, tool, environment or agent. Use it on one event loop.

    `name` says which, as in "the tool zoom". At most `concurrency` calls run at once. With their `timeout`, a call that
    may have passed it only by waiting for the others is repeated. The first failure of each kind is logged.
    """

    def __init__(self, name: str, concurrency: int, timeout: float | None = None) -> None:
        self.name, self._limit = name, CallLimit(concurrency, timeout)
        self._breakers: dict[str, CircuitBreaker] = defaultdict(CircuitBreaker)  # one source's service may be down
        self._paused_until, self._next_pause = 0.0, _FIRST_PAUSE
        self._over_quota_since: float | None = None
        self._reported: set[tuple[Kind, str]] = set()

    async def run[T](
        self,
        call: Callable[[], Awaitable[T | Failure]],
        source: str = "",
        prompt: Hashable = None,
        is_urgent: bool = False,
        queued_at: float | None = None,
    ) -> T | Failure:
        """Makes a call when its turn comes, again after each pause for a quota, and returns its result or failure.

        `source` and `prompt` say which row the call is for, if that is known. `queued_at` is the `time.monotonic` time
        at which the caller began to wait, if that was before now.
        """
        breaker, queued_at = self._breakers[source], queued_at or time.monotonic()
        repeats = 0
        while True:
            await self._limit.slots.acquire(is_urgent)
            try:
                while (pause := self._paused_until - time.monotonic()) > 0:
                    await asyncio.sleep(pause)
                if refusal := breaker.refusal(queued_at):
                    return refusal
                outcome = await breaker.watch(self._attempt(call, may_repeat=repeats < _MOST_REPEATS), prompt)
            finally:
                self._limit.slots.release()
            if not isinstance(outcome, Failure):
                self._over_quota_since, self._next_pause = None, _FIRST_PAUSE
                return outcome
            if outcome.kind is not Kind.QUOTA:
                return self.reported(replace(outcome, at=time.monotonic()))  # it may come from another machine
            if outcome is _CROWDED_OUT:
                repeats += 1
            elif not self._pause(outcome.retry_after):
                reason = f"its quota allows no call for more than {_MOST_QUOTA_SECONDS // 60} minutes"
                return self.reported(Failure(Kind.OUTAGE, reason, outcome.error_type))
            is_urgent = True  # it has had its turn in the queue

    async def _attempt[T](self, call: Callable[[], Awaitable[T | Failure]], may_repeat: bool) -> T | Failure:
        """Makes a call once, and adjusts the limit on concurrent calls by how it ends."""
        admission = self._limit.admit()
        outcome = await call()
        if not isinstance(outcome, Failure):
            self._limit.succeeded(admission)
            return outcome
        if outcome.kind is Kind.HANG and may_repeat and self._limit.may_have_queued(admission):
            outcome = _CROWDED_OUT
        if outcome.kind is Kind.QUOTA:
            self._limit.lower(admission)
        return outcome

    def reported(self, failure: Failure) -> Failure:
        """Logs a failure if it is the first of its kind, and returns it."""
        if (failure.kind, failure.error_type) not in self._reported:
            self._reported.add((failure.kind, failure.error_type))
            detail = f"\n{failure.trace}" if failure.trace else f" {failure.reason}"
            log.warning("A call of %s failed. Further failures of this kind are only counted:%s", self.name, detail)
        return failure

    def _pause(self, asked: float | None) -> bool:
        """Pauses all calls for the seconds that a service asked for, or else for a time that doubles with each pause.

        Returns False, without pausing, if the quota has lasted or would last too long to wait for.
        """
        now = time.monotonic()
        is_paused = now < self._paused_until  # the calls that were in flight meet the same quota, one after another
        if is_paused and asked is None:
            return True
        seconds = self._next_pause if asked is None else max(asked, _LEAST_PAUSE)
        self._over_quota_since = self._over_quota_since or now
        if now + seconds - self._over_quota_since > _MOST_QUOTA_SECONDS:
            return False
        if not is_paused:
            log.info("The calls of %s have met a quota, and pause for %.0f s", self.name, seconds)
            self._next_pause = min(2 * self._next_pause, _LONGEST_PAUSE)
        self._paused_until = max(self._paused_until, now + seconds)
        return True
