"""The implementation of `Actor` for the Ray runtime, in which each worker process is a Ray actor."""

from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nemo_ext.core.errors import RunError, UserError
from nemo_ext.runtime.actors import Actor, Supervision
from nemo_ext.runtime.handles import Call, Cause
from nemo_ext.runtime.host import Host, PeerLost


class RayActor[W](Actor[W]):
    """A handle for a worker that runs in a Ray actor, on the node whose Ray id is `node`, or else on any node."""

    def __init__(self, name: str, supervision: Supervision, node: str | None = None, concurrency: int = 1) -> None:
        super().__init__(name, supervision)
        strategy = NodeAffinitySchedulingStrategy(node, soft=False) if node else None
        options = {"num_cpus": 0, "scheduling_strategy": strategy, "max_concurrency": concurrency}
        self._host = ray.remote(Host).options(**options).remote()

    def share[T](self, argument: T) -> T:
        """Puts an argument for several workers in Ray's object store, and returns the reference to pass in its place.

        Ray replaces the reference with the value before a worker sees it.
        """
        return ray.put(argument)

    def kill(self) -> None:
        ray.kill(self._host)

    def _send(self, call: Call[Any], method: str, args: tuple, kwargs: dict[str, Any]) -> None:
        reference = getattr(self._host, method).remote(*args, **kwargs)
        reference.future().add_done_callback(partial(self._settle, call))

    def _settle(self, call: Call[Any], done: Future[Any]) -> None:
        """Completes `call` from Ray's finished future.

        A UserError or RunError from the worker is passed on as it is. Any other error becomes a WorkerFailure.
        """
        if (error := done.exception()) is None:
            call.set_result(done.result())
        elif isinstance(cause := getattr(error, "cause", None), UserError | RunError):
            call.set_exception(cause)
        elif isinstance(error, ray.exceptions.RayActorError):
            # Ray's message names the actor line by line, and gives its reason last.
            reason = str(error).strip().splitlines()[-1]
            self._fail(call, f"its process died, perhaps for lack of memory (Ray says: {reason})", Cause.DIED)
        elif isinstance(cause, PeerLost):
            self._fail(call, str(cause), Cause.LOST_A_PEER)
        else:
            self._fail(call, repr(cause or error))
