"""Finds a recipe's reward function, and calls it with the arguments that it names."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_ext.config.rewards import Reward
from nemo_ext.data.columns import Fields
from nemo_ext.errors import UserError
from nemo_ext.rewards.builtin import BUILT_IN
from nemo_ext.user_code import load_object

_OFFERED = (
    "response",
    "answer",
    "row",
    "messages",
    "tokens",
    "max_new_tokens",
    "truncated",
    "tool_calls",
    "environment_reward",
)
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
    text: str  # the last turn's, or what was given to the terminate tool
    tokens: int
    truncated: bool
    messages: Sequence[dict[str, str]] = ()  # all that follows the prompt, where that is more than `text`
    tool_calls: Sequence[dict[str, Any]] = ()
    environment_reward: float = 0.0


class RewardFunction:
    def __init__(self, settings: Reward) -> None:
        self.path, self._options = settings.function, settings.options
        self._function = load_object(self.path + ":compute_score" * self.path.endswith(".py"), "reward", BUILT_IN)
        self.name = settings.function.removesuffix(".py").replace(":", ".").replace("/", ".").rpartition(".")[2]
        if hasattr(self._function, "step"):
            from nemo_ext.rewards.nemo_environment import NemoEnvironment

            self._function, self._options = NemoEnvironment(self._function, settings.options), {}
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
        self.reads_environment = "environment_reward" in self._wanted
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
            "messages": [*problem.messages, *(response.messages or [{"role": "assistant", "content": response.text}])],
            "tokens": response.tokens,
            "max_new_tokens": problem.max_new_tokens,
            "truncated": response.truncated,
            "tool_calls": list(response.tool_calls),
            "environment_reward": response.environment_reward,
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
