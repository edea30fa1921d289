"""Makes vLLM raise at once when any rank of a replica fails, and keeps the type of that rank's error.

vLLM reads its ranks' replies in rank order. In a forward pass it reads only one rank's, and the others drop their
exceptions. The rank that it waits for is usually blocked in a collective with the one that failed, so the call would
hang until a timeout. Importing this module does not import vLLM.
"""

import math
import time
import weakref
from collections import deque
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from nemo_ext.core.errors import RunError, UserError

NEEDED_BY = {"vllm": "==0.32.*"}

_POLL_SECONDS = 0.5  # how long one rank's reply is awaited before the other ranks are checked

type _Reply = tuple[Any, Any]  # vLLM's status and result


@dataclass(frozen=True)
class _Failure:
    """A rank's exception, sent as if it were a result, because vLLM would send only an exception's text."""

    error: Exception


@cache
def report_failures_of_all_ranks() -> None:
    """Patches vLLM's executor for several ranks. The engine's process and each worker's must call it before use."""
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor, WorkerProc

    execute, handle_output = WorkerProc._execute_worker_rpc, WorkerProc.handle_output

    def execute_and_report(self: Any, request: tuple) -> None:
        *call, replying_rank = request
        self.replies_to_this_call = replying_rank in (None, self.rank)
        execute(self, (*call, None))

    def send_failure_or_wanted_result(self: Any, output: Any) -> None:
        if isinstance(output, RunError | UserError):
            handle_output(self, _Failure(output))
        elif isinstance(output, Exception):  # other exceptions may not survive pickling
            handle_output(self, _Failure(RuntimeError(f"vLLM rank {self.rank} raised {output!r}")))
        elif self.replies_to_this_call:
            handle_output(self, output)

    def read_all_ranks(self: Any) -> None:
        reader = ReplyReader(self)
        for rank, queue in enumerate(self.response_mqs):
            queue.dequeue = partial(reader.next_reply, rank)

    WorkerProc._execute_worker_rpc, WorkerProc.handle_output = execute_and_report, send_failure_or_wanted_result
    MultiprocExecutor._post_init_executor = read_all_ranks


class ReplyReader:
    """Reads the replies of a vLLM executor's ranks, and watches all the ranks for a failure while it waits for one.

    After a failure every read raises the same error, since the ranks are then no longer at the same call.
    """

    def __init__(self, executor: Any) -> None:
        import zmq

        self._executor, self._queues = executor, list(executor.response_mqs)
        self._unread: list[deque[_Reply]] = [deque() for _ in self._queues]
        self._error: Exception | None = None
        # vLLM watches only this node's processes. The death of a rank on another node shows as a closed connection.
        self._disconnections = {}
        for rank, queue in enumerate(self._queues):
            if queue._is_remote_reader:
                self._disconnections[rank] = monitor = queue.remote_socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
                weakref.finalize(queue, monitor.close, 0)  # the queue's own finalizer waits for every socket to close

    def next_reply(self, rank: int, timeout: float | None = None) -> _Reply:
        """Returns a rank's next reply. Raises the first error of any rank, or TimeoutError after `timeout` seconds."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while not (self._error or self._unread[rank] or self._receive(rank, _POLL_SECONDS)):
            self._check_all_ranks()
            if not (self._error or self._unread[rank]) and time.monotonic() > deadline:
                raise TimeoutError
        if self._error:
            raise self._error
        return self._unread[rank].popleft()

    def _check_all_ranks(self) -> None:
        """Stores the replies that have arrived from any rank, and records an error if a rank has died."""
        if self._executor.is_failed:
            self._error = RuntimeError("the process of a vLLM rank died")
        for rank in range(len(self._queues)):
            while not self._error and self._receive(rank, 0):
                pass
        for rank, disconnection in self._disconnections.items():
            if not self._error and disconnection.poll(0):
                self._error = RuntimeError(f"vLLM rank {rank}, on another node, died or lost its connection")

    def _receive(self, rank: int, seconds: float) -> bool:
        """Waits up to `seconds` for a rank's reply, stores it or its error, and returns whether one came."""
        queue = self._queues[rank]
        position = queue.current_idx
        try:
            status, result = type(queue).dequeue(queue, seconds)
        except TimeoutError:
            if queue.current_idx == position:
                return False
            # A reply too large for the shared memory is announced there, and is still on its way through a socket.
            status, result = queue.recv(queue.local_socket, None)
        if isinstance(result, _Failure):
            self._error = result.error
        elif status is status.FAILURE:
            self._error = RuntimeError(f"vLLM rank {rank} failed: {result}")
        else:
            self._unread[rank].append((status, result))
        return True
