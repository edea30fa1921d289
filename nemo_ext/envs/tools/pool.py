"""Decides where a call runs, and how many run at once."""

import asyncio
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass

from nemo_ext.config.tools import Tools
from nemo_ext.envs.tools.builtin import BUILT_IN
from nemo_ext.envs.tools.dialects import Call
from nemo_ext.envs.tools.interface import ToolFailure
from nemo_ext.envs.tools.pictures import Kept
from nemo_ext.envs.tools.runner import Outcome, RunnerSetup, ToolRunner
from nemo_ext.runtime.handles import Handle, InProcess, result_of

log = logging.getLogger(__name__)

# A message to a worker costs the driver more than all else about a call, so quick calls travel together.
_BUNDLE_SIZE, _BUNDLE_SECONDS = 16, 0.005

type _Bundle = list[tuple[Call, Kept | None]]


def needs_workers(settings: Tools) -> bool:
    """Whether anything would run outside the driver."""
    has_built_in = any(path in BUILT_IN and path != "terminate" for path in settings.use)
    return has_built_in or (settings.spread and bool(settings.use or settings.environment))


@dataclass(eq=False)
class Runner:
    """A `ToolRunner`, with the calls and sessions that it has."""

    handle: Handle[ToolRunner]
    load: int = 0


class ToolPool:
    """The workers, and one runner in the driver for what must stay in one process."""

    def __init__(self, setup: RunnerSetup, workers: Sequence[Handle[ToolRunner]] = ()) -> None:
        self.store = setup.store
        self._local = Runner(InProcess(ToolRunner(setup), at_once=True))
        self._workers = [Runner(worker) for worker in workers] or [self._local]
        self._bundle: _Bundle | None = None  # that further calls may join

    @property
    def cores(self) -> int:
        """About how many calls can compute at once."""
        return max(len(os.sched_getaffinity(0)), len(self._workers))

    @property
    def workers(self) -> int:
        """How many runners the built-in tools have."""
        return len(self._workers)

    def runner(self, may_spread: bool) -> Runner:
        """The one with the least work, among those that may do it."""
        return min(self._workers, key=lambda worker: worker.load) if may_spread else self._local

    async def call(self, call: Call, picture: Kept | None, may_spread: bool) -> Outcome | ToolFailure:
        """By itself, so that it holds up no other."""
        (outcome,) = await self._send([(call, picture)], may_spread)
        return outcome

    async def call_quick(self, call: Call, picture: Kept | None) -> Outcome | ToolFailure:
        """With others that come at the same moment."""
        if self._bundle is None or len(self._bundle) == _BUNDLE_SIZE:
            self._bundle = []
            self._sending = asyncio.create_task(self._send_soon(self._bundle))
        place, sending = len(self._bundle), self._sending
        self._bundle.append((call, picture))
        return (await asyncio.shield(sending))[place]

    async def _send_soon(self, bundle: _Bundle) -> list[Outcome | ToolFailure]:
        await asyncio.sleep(_BUNDLE_SECONDS)
        if self._bundle is bundle:
            self._bundle = None
        return await self._send(bundle, may_spread=True)

    async def _send(self, bundle: _Bundle, may_spread: bool) -> list[Outcome | ToolFailure]:
        runner = self.runner(may_spread)
        runner.load += len(bundle)
        try:
            return await result_of(runner.handle.submit(ToolRunner.call_each, bundle))
        finally:
            runner.load -= len(bundle)


class Guard:
    """For one tool or environment. Each has its own slots, so a slow one holds up only the episodes that call it."""

    def __init__(self, name: str, slots: int) -> None:
        self._name, self.slots = name, asyncio.Semaphore(slots)
        self._reported: set[str] = set()

    def checked(self, outcome: Outcome | ToolFailure) -> Outcome:
        """Raises a failure."""
        if isinstance(outcome, ToolFailure):
            raise self.reported(outcome)
        return outcome

    def reported(self, failure: ToolFailure) -> ToolFailure:
        """Logs the first of each kind that is not the policy's own doing."""
        kind = failure.cause or failure.kind
        if failure.kind != "bad_arguments" and kind not in self._reported:
            self._reported.add(kind)
            detail = failure.detail or str(failure)
            log.warning("%s failed, and further failures of this kind are only counted: %s", self._name, detail)
        return failure
