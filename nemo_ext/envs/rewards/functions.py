"""Loads a reward function that a recipe names, and calls it with the arguments that its signature asks for."""

import inspect
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from PIL.Image import Image as Picture

from nemo_ext.config.rewards import Reward
from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Sample
from nemo_ext.envs.rewards.arguments import (
    ANSWER_COLUMNS,
    GROUP_ARGUMENTS,
    NATIVE_ARGUMENTS,
    OF_THE_PROMPT,
    PROMPT_ARGUMENTS,
    TEXT_ALIASES,
    TRL_ARGUMENT_NAMES,
    VERL_ARGUMENT_NAMES,
    VERL_EASYR1_ARGUMENTS,
    Problem,
    Response,
    trl_arguments,
)
from nemo_ext.envs.rewards.builtin import BUILT_IN, MULTI_ANSWER_REWARDS
from nemo_ext.system.user_code import load_object

# The parameters that need the row's true answer, the whole row, and the response's token count.
_ANSWERS = {"answer", "answers", "ground_truth", "ground_truths", "reward_input", "reward_inputs"}
_FROM_THE_ROW = {"row", "extra_info", "extra_infos", *_ANSWERS} - {"answer", "answers"}
_TOKEN_COUNTS = {"tokens", "completion_ids"}
# The parameters that say nothing about an answer but its length.
_LENGTHS = {"tokens", "truncated"}
_ABOUT_THE_PROMPT = {"row", "answer", "answers", "max_new_tokens", "data_source", "ground_truth", "extra_info"}
_ABOUT_THE_PROMPT |= PROMPT_ARGUMENTS.keys()
_SINGULARS = NATIVE_ARGUMENTS | PROMPT_ARGUMENTS | VERL_EASYR1_ARGUMENTS


class RewardFunction:
    """One reward function of a recipe, built-in or user-defined, wrapped so that all are called in the same way.

    The parameter names say which convention the function follows: ours, verl's, EasyR1's or TRL's. It is called on one
    response at a time, or on a whole group if it takes plurals such as `responses` or `completions`. A NeMo-RL
    environment class is accepted too. The constructor raises UserError if the function cannot be loaded or called.
    """

    def __init__(self, settings: Reward) -> None:
        self.path, self._options, self._settings = settings.function, settings.options, settings
        target = self.path
        if target.endswith(".py"):
            target += ":compute_score"
        self._function = load_object(target, "reward", BUILT_IN)
        self.name = settings.function.removesuffix(".py").replace(":", ".").replace("/", ".").rpartition(".")[2]
        is_environment = hasattr(self._function, "step")
        if is_environment:
            from nemo_ext.envs.rewards.nemo_environment import NemoEnvironment

            self._function, self._options = NemoEnvironment(self._function, settings.options), {}
        if not callable(self._function):
            raise UserError(f"the reward {self.path} is not a function")
        self.is_async = inspect.iscoroutinefunction(self._function)
        self._read_signature(inspect.signature(self._function))
        of_the_answer = self._wanted - _ABOUT_THE_PROMPT
        reads_only_length = bool(of_the_answer) and of_the_answer <= _LENGTHS
        self.is_task = settings.may_be_task and (settings.task is True or not reads_only_length)
        # Whether a text can be scored without an episode behind it, as `nemo-ext plan` does with the true answers.
        self.scores_text_alone = bool(of_the_answer - _LENGTHS) and not (is_environment or self._needs_episode)

    def _read_signature(self, signature: inspect.Signature) -> None:
        """Works out from a reward function's parameter names which arguments to pass, and whose calling convention it
        follows: ours, verl's, EasyR1's or TRL's.
        """
        parameters = [each for each in signature.parameters.values() if each.name not in self._options]
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        names = {each.name for each in named}
        required = {each.name for each in named if each.default is each.empty}

        self._is_trl_style = "completions" in names and not names & {"response", *TEXT_ALIASES}
        self.takes_groups = self._is_trl_style or bool(required & GROUP_ARGUMENTS.keys())
        self._columns = required - set(TRL_ARGUMENT_NAMES) if self._is_trl_style else set()
        offered = GROUP_ARGUMENTS | OF_THE_PROMPT if self.takes_groups else _SINGULARS
        self._wanted = names if self._is_trl_style else names & offered.keys()
        self.reads_images = not self._is_trl_style and "prompt_images" in self._wanted
        if self._takes_any and not self.takes_groups and not names & {*TEXT_ALIASES, "reward_input"}:
            self._wanted |= NATIVE_ARGUMENTS.keys() - self._options.keys()
        plural = "s" if self.takes_groups else ""
        if self._takes_any and f"solution_str{plural}" in names:
            self._wanted |= {name + plural for name in VERL_ARGUMENT_NAMES} - self._options.keys()
        self._needs_answer = not self._is_trl_style and bool(required & _ANSWERS)
        self._needs_row = self._is_trl_style or bool(self._wanted & _FROM_THE_ROW)
        self.reads_environment = "environment_reward" in self._wanted
        self._needs_episode = bool(names & {"environment_reward", "tool_calls"})
        self.counts_tokens = bool(names & _TOKEN_COUNTS)
        try:
            signature.bind(**dict.fromkeys(self._wanted), **self._options)
        except TypeError as error:
            raise UserError(
                f"the reward {self.path} cannot be called: {error}. It may take {', '.join(NATIVE_ARGUMENTS)}, "
                "and its options; docs/rewards.md lists the names from verl, TRL and EasyR1"
            ) from None

    def applies_to(self, source: str) -> bool:
        """Whether this reward function scores rows from the data source `source`."""
        return self._settings.applies_to(source)

    def require_arguments(self, sample: Sample) -> None:
        """Raises UserError if the sample lacks a true answer or a column that this reward function requires."""
        if self._needs_answer and sample.answer is None:
            raise UserError(f"the reward {self.name} needs an answer; see data.columns.answer")
        for column in self._columns - sample.row.keys():
            if column not in ANSWER_COLUMNS or sample.answer is None:
                raise UserError(f"the reward {self.name} takes the column {column}, which the row does not have")

    def without_unused_fields(
        self, problem: Problem, responses: Sequence[Response], pictures: list[Picture]
    ) -> tuple[Problem, Sequence[Response]]:
        """Returns copies of a prompt's data and its responses without the large fields that this reward function does
        not read.

        This keeps the message to the function's process small, since a dataset row can contain its images. `pictures`
        are the prompt's images, if the function reads them.
        """
        if not self._is_trl_style:
            responses = [replace(each, token_ids=()) if len(each.token_ids) else each for each in responses]
        return replace(problem, row=problem.row if self._needs_row else {}, pictures=partial(list, pictures)), responses

    def __call__(self, problem: Problem, response: Response) -> Any:
        """Calls the reward function on one response, and returns its raw result. A coroutine is not awaited.

        If the row accepts several answers, a built-in reward that compares answers returns its best score over them.
        """
        arguments = {name: _SINGULARS[name](problem, response) for name in self._wanted} | self._options
        if problem.accepted and self._function in MULTI_ANSWER_REWARDS:
            return max(self._function(**arguments | {"answer": answer}) for answer in problem.accepted)
        return self._function(**arguments)

    def call_on_group(self, problem: Problem, responses: Sequence[Response]) -> Any:
        """Calls the reward function once on a whole group, and returns its raw result. A coroutine is not awaited."""
        if self._is_trl_style:
            offered = trl_arguments(problem, responses, self._settings.completions)
            arguments = {name: value for name, value in offered.items() if self._takes_any or name in self._wanted}
        else:
            arguments = {
                name: OF_THE_PROMPT[name](problem, responses[0])
                if name in OF_THE_PROMPT
                else [GROUP_ARGUMENTS[name](problem, response) for response in responses]
                for name in self._wanted
            }
        return self._function(**arguments | self._options)
