"""A user's environment, or NeMo-RL's, as the counterpart of episodes."""

import inspect
import math
from collections.abc import Callable
from functools import partial
from typing import Any

from nemo_ext.config.tools import Tools
from nemo_ext.data.sample import Sample
from nemo_ext.errors import UserError
from nemo_ext.rewards.nemo_environment import NemoEnvironment, NemoEpisode
from nemo_ext.tools.deadline import awaited, within
from nemo_ext.tools.reaction import CallRecord, Content, Pictures, Reaction, ToolFailure, as_content
from nemo_ext.user_code import load_object

NAME = "environment"  # in metrics


class Environment:
    def __init__(self, settings: Tools) -> None:
        path, options, self._timeout = settings.environment or "", settings.environment_options, settings.timeout
        kind = load_object(path, "environment", {})
        self._make: Callable[[Sample], Any]
        if hasattr(kind, "global_post_process_and_metrics") or hasattr(kind, "__ray_metadata__"):
            self._make = partial(NemoEpisode, NemoEnvironment(kind, options))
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
        self._make = lambda sample: kind(**options)

    def for_episode(self, sample: Sample) -> "_Session":
        return _Session(partial(self._make, sample), sample, self._timeout)


class _Session:
    role = "user"

    def __init__(self, make: Callable[[], Any], sample: Sample, timeout: float) -> None:
        self._make, self._sample, self._timeout = make, sample, timeout
        self._instance: Any = None

    def react(self, text: str, pictures: Pictures, is_last_turn: bool) -> Reaction:
        try:
            return within(self._timeout, partial(self._step, text, pictures))
        except ToolFailure as failure:
            return Reaction([self.refusal(str(failure))], [CallRecord(NAME, failure=failure.kind)])

    def refusal(self, reason: str) -> Content:
        return [f"Error: {reason}"]

    def _step(self, text: str, pictures: Pictures) -> Reaction:
        if self._instance is None:
            instance = self._make()
            if awaited(instance.reset(dict(self._sample.row), [picture().copy() for picture in pictures])) is not None:
                raise TypeError("reset must return nothing, since the row is the first observation")
            self._instance = instance
        observation, reward, is_done = awaited(self._instance.step(text))
        if not math.isfinite(reward):
            raise ValueError(f"the reward is {reward}")
        content = as_content("" if observation is None else observation)
        return Reaction([content], [CallRecord(NAME)], bool(is_done), reward=float(reward))
