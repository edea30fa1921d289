"""Finds a recipe's agent, and calls it with the arguments that it names."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.envs.rewards.score import as_score
from nemo_ext.system.user_code import load_object

ARGUMENTS = ("base_url", "api_key", "model", "messages", "tools", "row", "answer")


@dataclass(frozen=True)
class AgentFailure:
    """Why an episode has no reward."""

    reason: str
    is_a_hang: bool = False
    trace: str = ""


type Outcome = float | AgentFailure | None  # None leaves the reward to the recipe


class AgentFunction:
    """Constructing it checks that the function can be called."""

    def __init__(self, path: str, options: Mapping[str, Any]) -> None:
        self.path, self._options = path, options
        self._function = load_object(path, "agent", {})
        try:
            if taken := [key for key in options if key in ARGUMENTS]:
                raise TypeError(f"{taken[0]} is given to it, and cannot be an option")
            signature = inspect.signature(self._function)
            takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
            self.reads = [name for name in ARGUMENTS if takes_any or name in signature.parameters]
            signature.bind(**dict.fromkeys(self.reads), **options)
        except (TypeError, ValueError) as error:
            raise UserError(
                f"the agent {path} cannot be called: {error}. It may take {', '.join(ARGUMENTS)}, and its options"
            ) from None
        if not {"base_url", "api_key"} <= set(self.reads):
            raise UserError(f"the agent {path} must take base_url and api_key, which say where the policy is")
        self.is_async = inspect.iscoroutinefunction(self._function)

    def __call__(self, arguments: Mapping[str, Any]) -> Any:
        """Whatever the function returns, a coroutine included."""
        return self._function(**arguments, **self._options)


def as_reward(returned: Any) -> float | None:
    """Text is refused: an agent that returns its final answer, "42", has not earned 42."""
    if returned is None:
        return None
    if isinstance(returned, str | bytes):
        raise TypeError(f"it returned the text {returned!r:.60}; return a reward, or None for the recipe's rewards")
    return as_score(returned)
