"""The driver's traffic with one replica."""

from collections import deque

from nemo_ext.inference.engine import Engine, Progress, Usage
from nemo_ext.inference.group_inference import PendingTurn
from nemo_ext.inference.replica import Replica
from nemo_ext.runtime.handles import Call, result_of

_CALLS_AHEAD = 2  # the engine goes straight on to the second, however busy the driver is


class ReplicaClient:
    """Holds the turns that a replica owes, sends it new ones, and takes its reports."""

    def __init__(self, replica: Replica, usage: Usage, report_seconds: float) -> None:
        self.replica, self._usage, self._report_seconds = replica, usage, report_seconds
        self.failure: str | None = None  # until the replica has been started again
        self._pending: dict[int, PendingTurn] = {}
        self._unsent: list[PendingTurn] = []
        self._calls: deque[Call[Progress]] = deque()

    @property
    def load(self) -> int:
        """The turns that it owes."""
        return len(self._pending)

    def add(self, pending: PendingTurn) -> None:
        """It goes out with the next call."""
        self._pending[pending.asked.id] = pending
        self._unsent.append(pending)

    async def exchange(self, may_decode: bool) -> bool:
        """Takes one report. Returns False once none is to come."""
        while may_decode and self._pending and len(self._calls) < _CALLS_AHEAD:
            requests = [pending.request() for pending in self._unsent]
            self._unsent = []
            self._calls.append(self.replica.engine.submit(Engine.advance, requests, self._report_seconds))
        if not self._calls:
            return False
        self._receive(await result_of(self._calls.popleft()))
        return True

    async def pause(self) -> None:
        """Fetches the tokens of the unfinished turns. No other call may be under way."""
        if self._pending:
            self._receive(await result_of(self.replica.engine.submit(Engine.pause)))

    def take_back(self) -> list[PendingTurn]:
        """All that it owes, once it has failed."""
        pending = list(self._pending.values())
        self._pending, self._unsent = {}, []
        self._calls.clear()
        return pending

    def _receive(self, progress: Progress) -> None:
        self._usage.add(progress.usage)
        for output in progress.outputs:
            pending = self._pending[output.request]
            pending.group.record(pending, output)
            if output.is_finished:
                del self._pending[output.request]
