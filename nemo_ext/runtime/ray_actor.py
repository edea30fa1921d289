"""The implementation of `Actor` for the Ray runtime, in which each worker process is a Ray actor."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Concatenate

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_ext.core.errors import RunError, UserError
from nemo_ext.runtime.actors import Actor, Supervision
from nemo_ext.runtime.handles import Call, Cause, Deferred
from nemo_ext.runtime.host import Host, PeerLost
from nemo_ext.runtime.object_store import InObjectStore


class RayActor[W](Actor[W]):
    """A handle for a worker that runs in a Ray actor, on the node whose Ray id is `node`, or else on any node."""

    def __init__(self, name: str, supervision: Supervision, node: str | None = None, concurrency: int = 1) -> None:
        super().__init__(name, supervision)
        strategy = NodeAffinitySchedulingStrategy(node, soft=False) if node else None
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "max_concurrency": concurrency}
        # Task events cost the driver time for every call, and only Ray's dashboard reads them.
        self._host = ray.remote(Host).options(**options, enable_task_events=False).remote()

    def submit[**P, R](self, method: Callable[Concatenate[W, P], R], *args: P.args, **kwargs: P.kwargs) -> Call[R]:
        if not (parts := getattr(method, "bulk_parts", 0)):
            return super().submit(method, *args, **kwargs)
        seconds = self._supervision.seconds_for(method)
        return self._call_host(seconds, "call_and_split", (parts, method.__name__, seconds, *args), kwargs)

    def share[T](self, argument: T | Deferred[T]) -> T:
        """Puts an argument for several workers in Ray's object store, and returns the reference to pass in its place.

        Ray replaces the reference with the value before a worker sees it.
        """
        return ray.put(argument)

    def kill(self) -> None:
        ray.kill(self._host)

    def _send(self, call: Call[Any], method: str, args: tuple, kwargs: dict[str, Any]) -> None:
        if method == "call_and_split":
            reference, *bulk = self._host.call_and_split.options(num_returns=1 + args[0]).remote(*args, **kwargs)
        else:
            reference, bulk = getattr(self._host, method).remote(*args, **kwargs), []
        reference.future().add_done_callback(partial(self._settle, call, bulk))

    def _settle(self, call: Call[Any], bulk: list[ray.ObjectRef], done: Future[Any]) -> None:
        """Completes `call` from Ray's finished future, and from the references to any `bulk` of its result.

        A UserError or RunError from the worker is passed on as it is. Any other error becomes a WorkerFailure.
        """
        if (error := done.exception()) is None:
            result = done.result()
            call.set_result(result.referring_to([InObjectStore(each) for each in bulk]) if bulk else result)
            return
        for each in bulk:  # each holds the same error, which Ray would print as unhandled if it were never read
            each.future()
        if isinstance(cause := getattr(error, "cause", None), UserError | RunError):
            call.set_exception(cause)
        elif isinstance(error, ray.exceptions.RayActorError):
            # Ray's message names the actor line by line, and gives its reason last.
            reason = str(error).strip().splitlines()[-1]
            self._fail(call, f"its process died, perhaps for lack of memory (Ray says: {reason})", Cause.DIED)
        elif isinstance(cause, PeerLost):
            self._fail(call, str(cause), Cause.LOST_A_PEER)
        else:
            self._fail(call, repr(cause or error))
