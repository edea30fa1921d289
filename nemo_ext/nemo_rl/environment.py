"""Runs a class written for NeMo-RL's EnvironmentInterface as a reward."""

import atexit
import inspect
from contextlib import ExitStack
from typing import Any

_RAY_CPUS = 64  # logical: an environment's own workers each ask for one


class EnvironmentReward:
    """The reward's options are the environment's config. It is built on first use, in the reward's process."""

    def __init__(self, environment: Any, config: dict[str, Any]) -> None:
        self._class, self._config = environment, config
        self._environment: Any = None

    def __call__(self, messages: list[dict[str, str]], row: dict[str, Any], answer: str | None = None) -> float:
        if self._environment is None:
            self._environment = self._build()
        metadata = {"ground_truth": answer} | (row.get("extra_env_info") or {})
        result = self._environment.step([messages], [metadata])
        if not result.terminateds[0]:
            raise ValueError("the environment asked for another turn, and a reward has only one")
        return float(result.rewards[0])

    def _build(self) -> Any:
        plain = self._class
        if actor := getattr(plain, "__ray_metadata__", None):
            # It runs right here, but it may start actors of its own, so it gets a private Ray.
            from nemo_ext.cluster.ray_session import private_ray
            from nemo_ext.config.schema import Cluster

            stack = ExitStack()
            stack.enter_context(private_ray(Cluster(), _RAY_CPUS))
            atexit.register(stack.close)
            plain = actor.modified_class.__ray_actor_class__
        parameters = inspect.signature(plain).parameters
        return plain(self._config) if set(parameters) - {"_ray_trace_ctx"} else plain()
