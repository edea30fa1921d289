"""Finds a recipe's reward function, and calls it with the arguments that it names."""

import importlib
import importlib.util
import inspect
import math
import os
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from nemo_ext.config.schema import Reward
from nemo_ext.data.columns import Fields
from nemo_ext.errors import UserError
from nemo_ext.rewards.builtin import BUILT_IN

_OFFERED = ("response", "answer", "row", "messages", "tokens", "max_new_tokens", "truncated")
_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


@dataclass(frozen=True)
class Problem:
    id: str
    source: str
    answer: str | None
    row: dict[str, Any]
    messages: list[dict[str, str]]  # the prompt, as text
    max_new_tokens: int


@dataclass(frozen=True)
class Response:
    text: str
    tokens: int
    truncated: bool


class RewardFunction:
    def __init__(self, settings: Reward) -> None:
        self.path, self._options = settings.function, settings.options
        self._function = load_object(settings.function)
        self.name = settings.function.removesuffix(".py").replace(":", ".").replace("/", ".").rpartition(".")[2]
        if hasattr(self._function, "step"):
            from nemo_ext.nemo_rl.environment import EnvironmentReward

            self._function, self._options = EnvironmentReward(self._function, settings.options), {}
        if not callable(self._function):
            raise UserError(f"the reward {self.path} is not a function")
        self.is_async = inspect.iscoroutinefunction(self._function)
        signature = inspect.signature(self._function)
        parameters = signature.parameters
        self._wanted = [name for name in (*_OFFERED, *_VERL) if name in parameters and name not in self._options]
        if any(each.kind is each.VAR_KEYWORD for each in parameters.values()) and "solution_str" not in parameters:
            self._wanted = list(dict.fromkeys([*self._wanted, *_OFFERED]))
        required = {name for name, each in parameters.items() if each.default is each.empty}
        self.needs_answer = bool(required & {"answer", "ground_truth"})
        self.needs_row = bool({"row", "ground_truth", "extra_info"} & set(self._wanted))
        try:
            signature.bind(**dict.fromkeys(self._wanted), **self._options)
        except TypeError as error:
            raise UserError(
                f"the reward {self.path} cannot be called: {error}. "
                f"It may take {', '.join(_OFFERED)}, or verl's {', '.join(_VERL)}, and its options"
            ) from None

    def __call__(self, problem: Problem, response: Response) -> Any:
        """Whatever the function returns, a coroutine included."""
        fields = Fields(problem.row)
        truth = fields.first("reward_model.ground_truth")  # verl's may be a list or an object
        offered = {
            "response": response.text,
            "answer": problem.answer,
            "row": problem.row,
            "messages": [*problem.messages, {"role": "assistant", "content": response.text}],
            "tokens": response.tokens,
            "max_new_tokens": problem.max_new_tokens,
            "truncated": response.truncated,
            "data_source": problem.source,
            "solution_str": response.text,
            "ground_truth": problem.answer if truth is None else truth,
            "extra_info": fields.first("extra_info") or {},
        }
        return self._function(**{name: offered[name] for name in self._wanted}, **self._options)


def as_score(result: Any) -> float:
    score = float(result["score"] if isinstance(result, dict) else result)
    if not math.isfinite(score):
        raise ValueError(f"the score is {score}")
    return score


def load_object(path: str) -> Any:
    """A built-in's name, `package.module:name`, `file.py:name`, or `file.py` for its compute_score."""
    if path in BUILT_IN:
        return BUILT_IN[path]
    module, _, name = (f"{path}:compute_score" if path.endswith(".py") else path).rpartition(
        ":" if ":" in path or path.endswith(".py") else "."
    )
    if not module:
        raise UserError(f"unknown reward {path}; use {', '.join(BUILT_IN)}, package.module:name or file.py:name")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # console scripts, unlike python -m, do not look here
    try:
        return getattr(
            _load_file(Path(module).expanduser()) if module.endswith(".py") else importlib.import_module(module), name
        )
    except Exception as error:
        raise UserError(f"cannot import the reward {path}: {error!r}") from None


def _load_file(path: Path) -> ModuleType:
    name = f"nemo_ext_user_{abs(hash(path.resolve()))}"
    if name not in sys.modules:
        sys.path.append(str(path.resolve().parent))  # for the modules beside it
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
