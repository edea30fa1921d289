"""Adapts a class written for NeMo-RL's EnvironmentInterface, for use as a reward or as a multi-turn environment."""

import atexit
import inspect
import re
import threading
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from nemo_ext.data.sample import Sample


class NemoEnvironment:
    """Wraps a NeMo-RL environment class, so that it can be stepped on one conversation or called as a reward function.

    The class is instantiated on first use, in the process that uses it. Episodes share that instance, and each keeps
    its state in the metadata that is passed to `step`.
    """

    def __init__(self, environment: Any, config: dict[str, Any]) -> None:
        self._class, self._config = environment, config
        self._environment: Any = None
        self._building = threading.Lock()

    def __call__(self, messages: list[dict[str, str]], row: dict[str, Any], answer: str | None = None) -> float:
        """Scores a finished conversation with one step of the environment, and returns that step's reward.

        Raises ValueError if the environment asks for another turn.
        """
        result = self.step(messages, first_metadata(row, answer))
        if not result.terminateds[0]:
            raise ValueError("the environment asked for another turn; name it in tools.environment, not in rewards")
        return float(result.rewards[0])

    def step(self, messages: list[dict[str, str]], metadata: Any) -> Any:
        """Steps the NeMo-RL environment on one conversation, as a batch of one, and returns its result unchanged."""
        with self._building:
            if self._environment is None:
                self._environment = self._build()
        return self._environment.step([messages], [metadata])

    def _build(self) -> Any:
        """Instantiates the environment in this process. A Ray actor class is unwrapped to its plain class first."""
        plain = self._class
        if actor := getattr(plain, "__ray_metadata__", None):
            _ensure_ray()  # the environment runs in this process, but may start Ray actors of its own
            plain = actor.modified_class.__ray_actor_class__
        parameters = inspect.signature(plain).parameters
        return plain(self._config) if set(parameters) - {"_ray_trace_ctx"} else plain()


class NemoEpisode:
    """One episode in a NeMo-RL environment, with the `reset` and `step` methods that our own environments have."""

    def __init__(self, environment: NemoEnvironment, sample: Sample) -> None:
        self._environment, self._answer, self._messages = environment, sample.answer, sample.as_text()

    def reset(self, row: dict[str, Any], images: list[Any]) -> None:
        """Starts the episode by building its initial metadata from the dataset row. The images are not used."""
        self._metadata = first_metadata(row, self._answer)

    def step(self, text: str) -> tuple[str, float, bool]:
        """Steps the NeMo-RL environment with the policy's turn, and returns (observation, reward, is_done)."""
        self._messages.append({"role": "assistant", "content": text})
        result = self._environment.step(list(self._messages), self._metadata)
        self._messages.append(result.observations[0])
        self._metadata = self._metadata if result.metadata[0] is None else result.metadata[0]
        return result.observations[0]["content"], float(result.rewards[0]), bool(result.terminateds[0])


def first_metadata(row: dict[str, Any], answer: str | None) -> dict[str, Any]:
    """Builds a NeMo-RL episode's initial metadata: the true answer as `ground_truth`, and the row's `extra_env_info`.

    Any <answer> tags are removed from the answer, as NeMo-RL's loaders do before an environment sees it.
    """
    if answer and (tagged := re.search("<answer>(.*?)</answer>", answer, re.DOTALL)):
        answer = tagged[1].strip()
    return {"ground_truth": answer} | deepcopy(row.get("extra_env_info") or {})


def _ensure_ray() -> None:
    """Starts a private Ray instance that lasts until this process exits, unless Ray is already initialised."""
    import ray

    from nemo_ext.config.cluster import Cluster
    from nemo_ext.runtime.ray_session import private_ray

    if not ray.is_initialized():
        stack = ExitStack()
        stack.enter_context(private_ray(Cluster()))
        atexit.register(stack.close)
