"""Loads the agent function that a recipe names, checks its signature, and converts its return value to a reward."""

import inspect
from collections.abc import Mapping
from typing import Any

from nemo_ext.core.errors import UserError
from nemo_ext.core.failures import Failure
from nemo_ext.envs.rewards.score import as_score
from nemo_ext.system.user_code import load_object

# The arguments that an agent function may take, besides its options.
ARGUMENTS = ("base_url", "api_key", "model", "messages", "tools", "row", "answer")
NAME = "the agent"  # in messages about its failures

type Outcome = float | Failure | None  # None means that the recipe's rewards score the episode


class AgentFunction:
    """A user's agent function, loaded from its import path, together with the options that the recipe gives it.

    The constructor checks the signature. It raises UserError if the function cannot be called with the supported
    arguments and its options, or does not take `base_url` and `api_key`. `reads` lists the supported arguments that the
    function takes.
    """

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
        """Calls the agent with `arguments` and its options. An async agent's coroutine is returned, not awaited."""
        return self._function(**arguments, **self._options)


def as_reward(returned: Any) -> float | None:
    """Converts an agent's return value to a reward. None stays None, and means that the recipe's rewards apply.

    Raises TypeError for text, so that an agent which returns its final answer, "42", does not get a reward of 42.
    """
    if returned is None:
        return None
    if isinstance(returned, str | bytes):
        raise TypeError(f"it returned the text {returned!r:.60}; return a reward, or None for the recipe's rewards")
    return as_score(returned)
