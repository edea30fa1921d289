"""Runs a class written for NeMo-RL's EnvironmentInterface, as a reward or over several turns."""

import atexit
import inspect
import re
import threading
from contextlib import ExitStack
from copy import deepcopy
from typing import Any

from nemo_ext.data.sample import Sample


class NemoEnvironment:
    """It is built on first use, in the process that uses it. An episode's state is in its metadata."""

    def __init__(self, environment: Any, config: dict[str, Any]) -> None:
        self._class, self._config = environment, config
        self._environment: Any = None
        self._building = threading.Lock()

    def __call__(self, messages: list[dict[str, str]], row: dict[str, Any], answer: str | None = None) -> float:
        """As a reward."""
        result = self.step(messages, first_metadata(row, answer))
        if not result.terminateds[0]:
            raise ValueError("the environment asked for another turn; name it in tools.environment, not in rewards")
        return float(result.rewards[0])

    def step(self, messages: list[dict[str, str]], metadata: Any) -> Any:
        """Sends one conversation as a batch of one, and returns the result as it comes."""
        with self._building:
            if self._environment is None:
                self._environment = self._build()
        return self._environment.step([messages], [metadata])

    def _build(self) -> Any:
        plain = self._class
        if actor := getattr(plain, "__ray_metadata__", None):
            _have_ray()  # it runs right here, but it may start actors of its own
            plain = actor.modified_class.__ray_actor_class__
        parameters = inspect.signature(plain).parameters
        return plain(self._config) if set(parameters) - {"_ray_trace_ctx"} else plain()


class NemoEpisode:
    """With the two methods of our own environments."""

    def __init__(self, environment: NemoEnvironment, sample: Sample) -> None:
        self._environment, self._answer, self._messages = environment, sample.answer, sample.as_text()

    def reset(self, row: dict[str, Any], images: list[Any]) -> None:
        """Takes the first metadata from the row. The images are not used."""
        self._metadata = first_metadata(row, self._answer)

    def step(self, text: str) -> tuple[str, float, bool]:
        """Returns the observation, the reward and whether the episode has ended."""
        self._messages.append({"role": "assistant", "content": text})
        result = self._environment.step(list(self._messages), self._metadata)
        self._messages.append(result.observations[0])
        self._metadata = self._metadata if result.metadata[0] is None else result.metadata[0]
        return result.observations[0]["content"], float(result.rewards[0]), bool(result.terminateds[0])


def first_metadata(row: dict[str, Any], answer: str | None) -> dict[str, Any]:
    """NeMo-RL's loaders take the <answer> tags off a solution before an environment sees it."""
    if answer and (tagged := re.search("<answer>(.*?)</answer>", answer, re.DOTALL)):
        answer = tagged[1].strip()
    return {"ground_truth": answer} | deepcopy(row.get("extra_env_info") or {})


def _have_ray() -> None:
    import ray

    from nemo_ext.config.cluster import Cluster
    from nemo_ext.runtime.ray_session import private_ray

    if not ray.is_initialized():
        stack = ExitStack()
        stack.enter_context(private_ray(Cluster()))
        atexit.register(stack.close)
