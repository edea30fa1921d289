"""Loads a recipe's reward functions and applies them."""

import importlib
import inspect
import math
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from nemo_ext.config.schema import Reward
from nemo_ext.data.records import Sample
from nemo_ext.errors import UserError
from nemo_ext.rewards.builtin import BUILT_IN

_OFFERED = ("response", "answer", "row")


class RewardFunction:
    def __init__(self, settings: Reward) -> None:
        self.weight = settings.weight
        self._path, self._options = settings.function, settings.options
        self._function = _resolve(settings.function)
        self.name = settings.function.replace(":", ".").rpartition(".")[2]
        signature = inspect.signature(self._function)
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
        self._wanted = [name for name in _OFFERED if takes_all or name in signature.parameters]
        self.needs_answer = "answer" in signature.parameters
        try:
            signature.bind(**dict.fromkeys(self._wanted), **self._options)
        except TypeError as error:
            raise UserError(
                f"the reward {self._path} cannot be called: {error}. It may take {', '.join(_OFFERED)} and its options"
            ) from None

    def __call__(self, response: str, sample: Sample) -> float:
        offered = {"response": response, "answer": sample.answer, "row": sample.row}
        try:
            score = float(self._function(**{name: offered[name] for name in self._wanted}, **self._options))
        except Exception as error:
            raise UserError(f"the reward {self._path} failed on {sample.id}: {error!r}") from error
        if not math.isfinite(score):
            raise UserError(f"the reward {self._path} gave {score} on {sample.id}")
        return score


class Rewards:
    def __init__(self, settings: Sequence[Reward]) -> None:
        self._functions = [RewardFunction(reward) for reward in settings]
        names = [function.name for function in self._functions]
        self.names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)]
        self.weights = [function.weight for function in self._functions]

    def require_answers(self, samples: Iterable[Sample]) -> None:
        needy = next((function for function in self._functions if function.needs_answer), None)
        unanswered = next((sample for sample in samples if sample.answer is None), None)
        if needy and unanswered:
            raise UserError(f"{unanswered.id}: the reward {needy.name} needs an answer, and the row has none")

    def __call__(self, response: str, sample: Sample) -> list[float]:
        """Each function's score, before weighting."""
        return [function(response, sample) for function in self._functions]


def _resolve(path: str) -> Callable[..., Any]:
    if path in BUILT_IN:
        return BUILT_IN[path]
    module, _, name = path.rpartition(":" if ":" in path else ".")
    if not module:
        raise UserError(f"unknown reward {path}; use {', '.join(BUILT_IN)} or package.module:function")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # console scripts, unlike python -m, do not look here
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise UserError(f"cannot import the reward {path}: {error!r}") from None
    if not callable(function):
        raise UserError(f"the reward {path} is not a function")
    return function
