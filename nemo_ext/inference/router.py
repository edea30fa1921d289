"""Deals groups to replicas, holds them still while weights change, and moves the work of one that fails."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from nemo_ext.config.rollout import Rollout
from nemo_ext.core.errors import LostWithWorker, WorkerFailure
from nemo_ext.inference.engine import REPORT_SECONDS, Usage
from nemo_ext.inference.group_inference import GroupInference, GroupJournal, PendingTurn
from nemo_ext.inference.replica import Replica
from nemo_ext.inference.replica_client import ReplicaClient
from nemo_ext.system.coroutines import cancel

_MOST_REPORTS_A_SECOND = 128  # from all replicas; each costs the driver about a millisecond
_QUEUE_SHARE = 0.25  # of its slots may wait at a replica, to take the place of turns that end


class Router:
    """It starts paused. `WeightSync` pauses and resumes it; all other code only opens groups."""

    def __init__(self, replicas: Sequence[Replica], settings: Rollout) -> None:
        self._settings, self._usage = settings, Usage()
        report_seconds = max(REPORT_SECONDS, len(replicas) / _MOST_REPORTS_A_SECOND)
        self.clients = [ReplicaClient(replica, self._usage, report_seconds) for replica in replicas]
        self.weight_version = -1
        self.on_resume: list[Callable[[], None]] = []
        self.has_no_replica = asyncio.Event()
        self._unplaced: dict[GroupInference, list[PendingTurn]] = {}  # oldest first
        self._exchanges: dict[ReplicaClient, asyncio.Task[None]] = {}
        self._is_paused, self._is_dealing_soon = True, False
        self._error: Exception | None = None
        self._holders, self._is_unheld = 0, asyncio.Event()
        self._is_unheld.set()
        self._seconds = 0.0  # that the engines have had their GPUs for
        self._counting_since: float | None = None

    def open_group(self, journal: GroupJournal | None = None, is_urgent: bool = False) -> GroupInference:
        """An urgent group does not wait behind others for room."""
        return GroupInference(self._send, {} if journal is None else journal, is_urgent)

    @asynccontextmanager
    async def holding_weights(self) -> AsyncIterator[None]:
        """No new version is published within this."""
        self._holders += 1
        self._is_unheld.clear()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._is_unheld.set()

    async def until_unheld(self) -> None:
        """Waits for every `holding_weights` to end."""
        await self._is_unheld.wait()

    async def pause(self) -> None:
        """Returns once no replica decodes, and the journals hold every token that has been sampled."""
        if self._is_paused:
            return
        self._is_paused = True
        await asyncio.gather(*self._exchanges.values())
        await asyncio.gather(*(self._pause(client) for client in self.clients))
        if self._settings.placement == "colocated":  # the trainer's turn is not the engines' to fill
            self._count_time(goes_on=False)
        if self._error:
            raise self._error

    def resume(self, weight_version: int) -> None:
        """Every replica that has not failed now holds this version."""
        self.weight_version, self._is_paused = weight_version, False
        self.has_no_replica.clear()
        self._count_time(goes_on=True)
        self._deal()
        for listener in self.on_resume:
            listener()

    def retire(self, client: ReplicaClient, failure: str) -> None:
        """Its turns go on elsewhere, from the tokens that they had at the last change of weights."""
        client.failure = failure
        client.replica.kill()
        moved: dict[GroupInference, list[PendingTurn]] = {}
        for pending in client.take_back():
            moved.setdefault(pending.group, []).append(pending)
        for group, turns in self._unplaced.items():
            moved.setdefault(group, []).extend(turns)
        self._unplaced = moved
        if all(each.failure for each in self.clients):
            self.has_no_replica.set()
        self._deal()

    def fail(self, error: Exception) -> None:
        """Every turn, now or later, raises this."""
        self._error = self._error or error
        waiting = [pending for turns in self._unplaced.values() for pending in turns]
        self._unplaced = {}
        for pending in [*waiting, *(pending for client in self.clients for pending in client.take_back())]:
            with suppress(asyncio.InvalidStateError):  # its episode was cancelled
                pending.ended.set_exception(self._error)

    async def close(self) -> None:
        """Stops talking to the replicas."""
        self._is_paused = True
        await cancel(self._exchanges.values())

    def take_metrics(self) -> dict[str, float]:
        """The engines' work since the last call."""
        self._count_time(goes_on=self._counting_since is not None)
        offered = len(self.clients) * self._settings.slots * self._seconds
        metrics = {
            "performance/engine_fill": min(self._usage.slot_seconds / offered, 1) if offered else 0.0,
            "performance/decode_iterations": self._usage.iterations,
            "performance/decoded_tokens": self._usage.tokens,
        }
        self._usage.iterations, self._usage.tokens, self._usage.slot_seconds = 0, 0, 0.0
        self._seconds = 0.0
        return metrics

    def _count_time(self, goes_on: bool) -> None:
        now = time.monotonic()
        if self._counting_since is not None:
            self._seconds += now - self._counting_since
        self._counting_since = now if goes_on else None

    def _send(self, pending: PendingTurn) -> None:
        if self._error:
            raise self._error
        group = pending.group
        if group.replica_index is not None and not self.clients[group.replica_index].failure:
            self.clients[group.replica_index].add(pending)
        else:
            self._unplaced.setdefault(group, []).append(pending)
        # Not at once, so that all the episodes which start together have asked, and travel in one call.
        if not self._is_dealing_soon:
            self._is_dealing_soon = True
            asyncio.get_running_loop().call_soon(self._deal)

    def _deal(self) -> None:
        self._is_dealing_soon = False
        living = [client for client in self.clients if not client.failure]
        if self._is_paused or not living:
            return
        self._place(living, [group for group in self._unplaced if group.is_urgent], room=None)
        # Running ahead, most groups wait here, for whichever replica has room first.
        room = self._settings.slots * (1 + _QUEUE_SHARE) if self._settings.max_staleness else None
        self._place(living, list(self._unplaced), room)
        for client in living:
            if client.load and client not in self._exchanges:
                self._exchanges[client] = asyncio.create_task(self._exchange(client))

    def _place(self, living: list[ReplicaClient], groups: list[GroupInference], room: float | None) -> None:
        for group in groups:
            client = min(living, key=lambda each: each.load)
            if room is not None and client.load >= room:
                return
            group.replica_index = self.clients.index(client)
            for pending in self._unplaced.pop(group):
                client.add(pending)

    async def _exchange(self, client: ReplicaClient) -> None:
        try:
            while await client.exchange(may_decode=not self._is_paused):
                if self._unplaced:
                    self._deal()
        except Exception as error:
            self._on_error(client, error)
        finally:
            del self._exchanges[client]

    async def _pause(self, client: ReplicaClient) -> None:
        try:
            await client.pause()
        except Exception as error:
            self._on_error(client, error)

    def _on_error(self, client: ReplicaClient, error: Exception) -> None:
        if isinstance(error, WorkerFailure) and not isinstance(error, LostWithWorker):
            self.retire(client, str(error))
        else:
            self.fail(error)
