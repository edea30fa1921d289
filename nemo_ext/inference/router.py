"""Balances sampling requests across the replicas of the inference engine.

The router also pauses generation while the weights are updated, and moves the requests of a failed replica to the
others.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

from nemo_ext.config.rollout import Rollout
from nemo_ext.core.errors import StoredValueLost, WorkerFailure
from nemo_ext.inference.engine import REPORT_SECONDS, Usage
from nemo_ext.inference.group_inference import GroupInference, GroupJournal, PendingTurn
from nemo_ext.inference.replica import Replica
from nemo_ext.inference.replica_client import ReplicaClient
from nemo_ext.system.coroutines import cancel

_MAX_REPORTS_PER_SECOND = 128  # from all replicas together; each costs the driver about a millisecond
_MAX_REPORTS_PER_SECOND_AHEAD = 48  # when generation runs ahead, other episodes fill the wait for a report
# The turns that may queue at a full replica, as a fraction of its batch size. They replace turns that finish.
_QUEUE_SHARE = 0.25


class Router:
    """Assigns each group of episodes to the least loaded engine replica, and sends the group's sampling requests there.

    A group is the answers to one prompt. The router starts paused. The `Publisher`, which loads new weights into the
    replicas, pauses and resumes it, and code that samples gets an `Inference` from `open_group`.
    """

    def __init__(self, replicas: Sequence[Replica], settings: Rollout) -> None:
        self._settings, self._usage = settings, Usage()
        rate = _MAX_REPORTS_PER_SECOND_AHEAD if settings.max_staleness else _MAX_REPORTS_PER_SECOND
        report_seconds = max(REPORT_SECONDS, len(replicas) / rate)
        self.clients = [ReplicaClient(replica, self._usage, report_seconds) for replica in replicas]
        self.weight_version = -1
        self.on_resume: list[Callable[[], None]] = []
        self.has_no_replica = asyncio.Event()  # set when every replica has failed
        self._unassigned: dict[GroupInference, list[PendingTurn]] = {}  # groups without a replica, oldest first
        self._exchanges: dict[ReplicaClient, asyncio.Task[None]] = {}
        self._is_paused, self._is_dispatch_scheduled = True, False
        self._error: Exception | None = None
        self._holders, self._is_unheld = 0, asyncio.Event()
        self._is_unheld.set()
        self._seconds = 0.0  # how long the engines have had their GPUs since the last `take_metrics`
        self._counting_since: float | None = None

    def open_group(self, journal: GroupJournal | None = None, is_urgent: bool = False) -> GroupInference:
        """Returns a new `GroupInference`, through which the episodes of one prompt sample their turns.

        Turns are recorded in `journal` for checkpoints to save, and those that it already holds are not sampled again.
        An urgent group is assigned to a replica ahead of the others, even if every replica is full.
        """
        return GroupInference(self._send, {} if journal is None else journal, is_urgent)

    @asynccontextmanager
    async def holding_weights(self) -> AsyncIterator[None]:
        """Keeps new weights from being loaded into the engine replicas until the `async with` block ends.

        All that is sampled within the block therefore has one weight version. Several blocks may be open at once.
        """
        self._holders += 1
        self._is_unheld.clear()
        try:
            yield
        finally:
            self._holders -= 1
            if not self._holders:
                self._is_unheld.set()

    async def until_weights_released(self) -> None:
        """Waits until new weights may be loaded into the engine replicas: until no `holding_weights` block is open."""
        await self._is_unheld.wait()

    async def pause(self) -> None:
        """Pauses generation on every replica, so that the weights can be updated.

        Returns once no replica is decoding, and every token that has been sampled is recorded for checkpoints to save.
        Raises the error given to `fail`, if there was one.
        """
        if self._is_paused:
            return
        self._is_paused = True
        await asyncio.gather(*self._exchanges.values())
        await asyncio.gather(*(self._pause(client) for client in self.clients))
        if self._settings.placement == "colocated":  # the trainer's time on the GPUs is not idle engine time
            self._count_time(keep_running=False)
        if self._error:
            raise self._error

    def resume(self, weight_version: int) -> None:
        """Resumes generation after a weight update, and calls the `on_resume` callbacks.

        Every replica that has not failed must already hold `weight_version`.
        """
        self.weight_version, self._is_paused = weight_version, False
        self.has_no_replica.clear()
        self._count_time(keep_running=True)
        self._dispatch()
        for listener in self.on_resume:
            listener()

    def retire(self, client: ReplicaClient, failure: str) -> None:
        """Marks an engine replica as failed, kills it, and reassigns its unfinished sampling requests to the other
        replicas.

        Those requests continue from the tokens that they had at the last weight update. `failure` is the reason to
        report.
        """
        client.failure = failure
        client.replica.kill()
        moved: dict[GroupInference, list[PendingTurn]] = {}
        for pending in client.take_pending():
            moved.setdefault(pending.group, []).append(pending)
        for group, turns in self._unassigned.items():
            moved.setdefault(group, []).extend(turns)
        self._unassigned = moved
        if all(each.failure for each in self.clients):
            self.has_no_replica.set()
        self._dispatch()

    def fail(self, error: Exception) -> None:
        """Makes every pending and future sampling request raise `error`. Only the first error given is kept."""
        self._error = self._error or error
        waiting = [pending for turns in self._unassigned.values() for pending in turns]
        self._unassigned = {}
        for pending in [*waiting, *(pending for client in self.clients for pending in client.take_pending())]:
            with suppress(asyncio.InvalidStateError):  # its episode was cancelled
                pending.ended.set_exception(self._error)

    async def close(self) -> None:
        """Shuts the router down by cancelling its tasks that call the replicas. The replicas keep running."""
        self._is_paused = True
        await cancel(self._exchanges.values())

    def take_metrics(self) -> dict[str, float]:
        """Returns the engines' performance metrics since the last call, and resets the counters.

        `tokens_per_iteration` is for one sequence, so it is above 1 only with speculative decoding.
        """
        self._count_time(keep_running=self._counting_since is not None)
        offered = len(self.clients) * self._settings.slots * self._seconds
        usage, self._seconds = self._usage.take(), 0.0
        metrics = {
            "performance/engine_fill": min(usage.slot_seconds / offered, 1) if offered else 0.0,
            "performance/decode_iterations": usage.iterations,
            "performance/decoded_tokens": usage.tokens,
            "performance/prefilled_tokens": usage.prefilled_tokens,
            "performance/preemptions": usage.preemptions,
        }
        if usage.sequence_iterations:
            metrics["performance/tokens_per_iteration"] = usage.tokens / usage.sequence_iterations
        return metrics

    def _count_time(self, keep_running: bool) -> None:
        """Updates the clock that measures the engines' time for the performance metrics.

        The elapsed time is added to the total if the clock was running. The clock then keeps running or stops.
        """
        now = time.monotonic()
        if self._counting_since is not None:
            self._seconds += now - self._counting_since
        self._counting_since = now if keep_running else None

    def _send(self, pending: PendingTurn) -> None:
        """Queues a sampling request on the engine replica that serves its group, which is the answers to one prompt.

        If the group has no working replica, the request waits until one is assigned.
        """
        if self._error:
            raise self._error
        group = pending.group
        if group.replica_index is not None and not self.clients[group.replica_index].failure:
            self.clients[group.replica_index].add(pending)
        else:
            self._unassigned.setdefault(group, []).append(pending)
        # Dispatch on the event loop's next iteration, so that episodes which start together are sent in one call.
        if not self._is_dispatch_scheduled:
            self._is_dispatch_scheduled = True
            asyncio.get_running_loop().call_soon(self._dispatch)

    def _dispatch(self) -> None:
        """Assigns the waiting groups of sampling requests to engine replicas.

        It also starts a task to call each replica that has work and no such task.
        """
        self._is_dispatch_scheduled = False
        living = [client for client in self.clients if not client.failure]
        if self._is_paused or not living:
            return
        self._assign(living, [group for group in self._unassigned if group.is_urgent], max_load=None)
        # When generation runs ahead of training, most groups wait in the router for the first replica with room.
        max_load = self._settings.slots * (1 + _QUEUE_SHARE) if self._settings.max_staleness else None
        self._assign(living, list(self._unassigned), max_load)
        for client in living:
            if client.load and client not in self._exchanges:
                self._exchanges[client] = asyncio.create_task(self._exchange(client))

    def _assign(self, living: list[ReplicaClient], groups: list[GroupInference], max_load: float | None) -> None:
        """Assigns each prompt's group of sampling requests, in order, to the least loaded engine replica.

        It stops once every replica has at least `max_load` requests. If `max_load` is None, there is no limit.
        """
        for group in groups:
            client = min(living, key=lambda each: each.load)
            if max_load is not None and client.load >= max_load:
                return
            group.replica_index = self.clients.index(client)
            for pending in self._unassigned.pop(group):
                client.add(pending)

    async def _exchange(self, client: ReplicaClient) -> None:
        """Keeps one replica decoding and collects its outputs, until it has no work or the router is paused."""
        try:
            while await client.exchange(may_decode=not self._is_paused):
                if self._unassigned:
                    self._dispatch()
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
        """Handles an error from a call to an engine replica.

        If the replica itself failed, it is killed and its requests move to the others. Any other error fails all
        requests.
        """
        if isinstance(error, WorkerFailure) and not isinstance(error, StoredValueLost):
            self.retire(client, str(error))
        else:
            self.fail(error)
