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
from nemo_ext.threads import Lane
from nemo_ext.tools.deadline import Guard, awaited
from nemo_ext.tools.reaction import CallRecord, Content, Pictures, Reaction, ToolFailure, as_content
from nemo_ext.user_code import load_object

NAME = "environment"  # in metrics


class Environment:
    def __init__(self, settings: Tools) -> None:
        path, options = settings.environment or "", settings.environment_options
        self._guard = Guard(f"The environment {path}", settings.timeout, settings.concurrency)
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
        return _Session(partial(self._make, sample), sample, self._guard)


class _Session:
    role = "user"

    def __init__(self, make: Callable[[], Any], sample: Sample, guard: Guard) -> None:
        self._make, self._sample, self._guard = make, sample, guard
        self._lane: Lane | None = None  # one thread throughout, for state that is bound to one
        self._instance: Any = None

    def react(self, text: str, pictures: Pictures, is_last_turn: bool) -> Reaction:
        lane, self._lane = self._lane or Lane(), None
        try:
            reaction = self._guard.run(partial(self._step, text, pictures), lane)
        except ToolFailure as failure:
            reaction = Reaction([self.refusal(str(failure))], [CallRecord(NAME, failure=failure.kind)])
        if not (reaction.is_done or is_last_turn or reaction.calls[0].failure == "timeout"):
            self._lane = lane
        return reaction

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
