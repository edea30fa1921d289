"""Loads a user's environment class, or one written for NeMo-RL, and runs an instance of it for each episode."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from nemo_ext.config.tools import Tools
from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Sample
from nemo_ext.envs.rewards.nemo_environment import NemoEnvironment, NemoEpisode
from nemo_ext.envs.tools.deadline import run_if_coroutine, run_with_timeout
from nemo_ext.envs.tools.interface import RawContent, ToolFailure, as_content
from nemo_ext.envs.tools.pictures import StoredPicture
from nemo_ext.system.threads import WorkerThread
from nemo_ext.system.user_code import load_object

NAME = "environment"  # stands in for a tool's name in the metrics of environment steps


class EnvironmentClass:
    """The environment class that `tools.environment` names. `make(sample)` creates the instance for one episode.

    The constructor loads the class, and raises UserError unless it accepts the recipe's options and has `reset(row,
    images)` and `step(text)`. A NeMo-RL environment is wrapped so that it has those methods.
    """

    def __init__(self, settings: Tools) -> None:
        path, options = settings.environment or "", settings.environment_options
        kind = load_object(path, "environment", {})
        self.make: Callable[[Sample], Any]  # creates the instance for one episode
        if hasattr(kind, "global_post_process_and_metrics") or hasattr(kind, "__ray_metadata__"):
            self.make = partial(NemoEpisode, NemoEnvironment(kind, options))
            return
        if not (inspect.isclass(kind) and hasattr(kind, "reset") and hasattr(kind, "step")):
            raise UserError(f"the environment {path} must be a class with reset(row, images) and step(text)")
        try:
            inspect.signature(kind).bind(**options)
            inspect.signature(kind.reset).bind("self", "row", "images")
            inspect.signature(kind.step).bind("self", "text")
        except TypeError as error:
            raise UserError(
                f"the environment {path} cannot be called: {error}. It takes tools.environment_options, "
                "and has reset(row, images) and step(text)"
            ) from None
        self.make = lambda sample: kind(**options)


class EnvironmentSession:
    """One episode's instance of a user's environment, which is created and reset at the first step.

    Every step runs in the same thread, because the environment may hold state that is bound to a thread. Only a timeout
    replaces the thread.
    """

    def __init__(self, environment: EnvironmentClass, sample: Sample, pictures: Sequence[StoredPicture]) -> None:
        self._environment, self._sample, self._pictures = environment, sample, pictures
        self._thread = WorkerThread()
        self._instance: Any = None

    def step(self, text: str, seconds: float) -> tuple[RawContent, float, bool]:
        """Steps the environment with the policy's turn, and returns the observation, the reward and whether it is done.

        Raises `ToolFailure` for any error, or if the step takes longer than `seconds`.
        """
        try:
            return run_with_timeout(seconds, partial(self._step, text), self._thread)
        except ToolFailure as failure:
            if failure.kind == "timeout":  # its thread was interrupted, or is stuck
                self._thread = WorkerThread()
            raise

    def _step(self, text: str) -> tuple[RawContent, float, bool]:
        if self._instance is None:
            instance = self._environment.make(self._sample)
            pictures = [picture.open().copy() for picture in self._pictures]
            if run_if_coroutine(instance.reset(dict(self._sample.row), pictures)) is not None:
                raise TypeError("reset must return nothing, since the row is the first observation")
            self._instance = instance
        observation, reward, is_done = run_if_coroutine(self._instance.step(text))
        if not math.isfinite(reward):
            raise ValueError(f"the reward is {reward}")
        return as_content("" if observation is None else observation), float(reward), bool(is_done)
