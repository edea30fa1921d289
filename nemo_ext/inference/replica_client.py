"""The driver's client for one replica of the inference engine. It sends sampling requests and collects the outputs."""

from collections import deque

from nemo_ext.inference.engine import Engine, Progress, Usage
from nemo_ext.inference.group_inference import PendingTurn
from nemo_ext.inference.replica import Replica
from nemo_ext.runtime.handles import Call, result_of

# A second call waits behind the running one, so that the engine keeps decoding however busy the driver is.
_MAX_CALLS_IN_FLIGHT = 2


class ReplicaClient:
    """Sends sampling requests to one replica of the inference engine, and passes its outputs to the waiting episodes.

    It keeps each turn until that has finished, so that the router can move the turn if the replica fails.
    """

    def __init__(self, replica: Replica, usage: Usage, report_seconds: float) -> None:
        self.replica, self._usage, self._report_seconds = replica, usage, report_seconds
        self.failure: str | None = None  # why the replica failed, until it has been restarted
        self._pending: dict[int, PendingTurn] = {}  # all unfinished turns, by request id
        self._unsent: list[PendingTurn] = []
        self._calls: deque[Call[Progress]] = deque()  # the `advance` calls in flight, oldest first

    @property
    def load(self) -> int:
        """The number of unfinished sampling requests assigned to the engine replica, including those not yet sent."""
        return len(self._pending)

    def add(self, pending: PendingTurn) -> None:
        """Assigns an episode's sampling request to this engine replica. It is sent with the next call to the engine."""
        self._pending[pending.original.id] = pending
        self._unsent.append(pending)

    async def exchange(self, may_decode: bool) -> bool:
        """Sends any new requests to the engine, then waits for one progress report and records its outputs.

        If `may_decode` is false, nothing is sent, and only calls already in flight are awaited. Returns False if there
        was no call to wait for.
        """
        while may_decode and self._pending and len(self._calls) < _MAX_CALLS_IN_FLIGHT:
            requests = [pending.request() for pending in self._unsent]
            self._unsent = []
            self._calls.append(self.replica.engine.submit(Engine.advance, requests, self._report_seconds))
        if not self._calls:
            return False
        self._receive(await result_of(self._calls.popleft()))
        return True

    async def pause(self) -> None:
        """Pauses the replica's engine, and records the tokens sampled so far for its unfinished turns.

        No other call to the engine may be in flight.
        """
        if self._pending:
            self._receive(await result_of(self.replica.engine.submit(Engine.pause)))

    def take_pending(self) -> list[PendingTurn]:
        """Removes and returns all of an engine replica's unfinished sampling requests, after the replica has failed.

        Calls in flight are abandoned.
        """
        pending = list(self._pending.values())
        self._pending, self._unsent = {}, []
        self._calls.clear()
        return pending

    def _receive(self, progress: Progress) -> None:
        """Records an engine's report: adds its counts of work to the totals, and gives each request its new tokens."""
        self._usage.add(progress.usage)
        for output in progress.outputs:
            pending = self._pending[output.request]
            pending.group.record(pending, output)
            if output.is_finished:
                del self._pending[output.request]
