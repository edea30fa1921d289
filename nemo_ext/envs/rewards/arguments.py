"""What a reward function can ask for, under our names and under those of verl, EasyR1 and TRL."""

from collections.abc import Callable, Collection, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import PIL.Image
from PIL.Image import Image as Picture

from nemo_ext.core.trajectory import Image
from nemo_ext.data.columns import PROMPT, Fields
from nemo_ext.data.sample import Sample

JUDGED_FRAMES = 8


@dataclass(frozen=True)
class Problem:
    """A row, as a reward sees it."""

    id: str
    source: str
    answer: str | None
    row: dict[str, Any]
    messages: list[dict[str, str]]  # the prompt, as text
    max_new_tokens: int
    accepted: tuple[str, ...] = ()  # where the row lists several right answers
    has_images: bool = False
    pictures: Callable[[], list[Picture]] = field(default=list, compare=False)  # for a judge; it stays in the driver

    @classmethod
    def of(cls, sample: Sample, max_new_tokens: int, pictures: Callable[[], list[Picture]] = list) -> Self:
        """From a sample that is a prompt."""
        messages, has_images = sample.as_text(), bool(sample.media)
        return cls(
            sample.id,
            sample.source,
            sample.answer,
            sample.row,
            messages,
            max_new_tokens,
            sample.accepted,
            has_images,
            pictures,
        )


def pictures_of(media: Sequence[Image]) -> list[Picture]:
    """As the policy saw them. A video gives a few of its frames, from the first to the last."""
    pictures = []
    for pixels in (each.pixels for each in media):
        frames = pixels if pixels.ndim == 4 else pixels[None]
        chosen = np.linspace(0, len(frames) - 1, min(len(frames), JUDGED_FRAMES)).round().astype(int)
        pictures += [PIL.Image.fromarray(frames[index]) for index in chosen]
    return pictures


@dataclass(frozen=True)
class Response:
    """All that followed a prompt."""

    text: str  # the last turn's, or what was given to the terminate tool
    tokens: int
    truncated: bool
    messages: Sequence[dict[str, str]] = ()  # all that follows the prompt, where that is more than `text`
    tool_calls: Sequence[dict[str, Any]] = ()
    environment_reward: float = 0.0
    token_ids: Collection[int] = ()

    @property
    def turns(self) -> list[dict[str, str]]:
        """Its messages, or else its text as a single turn of the assistant's."""
        return list(self.messages or [{"role": "assistant", "content": self.text}])


type Argument = Callable[[Problem, Response], Any]


def _ground_truth(problem: Problem, response: Response) -> Any:
    stored = Fields(problem.row).first("reward_model.ground_truth")  # verl's may be a list or an object
    return problem.answer if stored is None else stored


def _reward_input(problem: Problem, response: Response) -> dict[str, Any]:
    truth = _ground_truth(problem, response)
    return {"response": response.text, "response_length": response.tokens, "ground_truth": truth}


OURS: dict[str, Argument] = {
    "response": lambda problem, response: response.text,
    "answer": lambda problem, response: problem.answer,
    "answers": lambda problem, response: list(problem.accepted or filter(None, [problem.answer])),
    "row": lambda problem, response: problem.row,
    "messages": lambda problem, response: [*problem.messages, *response.turns],
    "tokens": lambda problem, response: response.tokens,
    "max_new_tokens": lambda problem, response: problem.max_new_tokens,
    "truncated": lambda problem, response: response.truncated,
    "tool_calls": lambda problem, response: list(response.tool_calls),
    "environment_reward": lambda problem, response: response.environment_reward,
}
# verl's and EasyR1's, for one answer.
TEXT_ALIASES = ("solution_str", "predict_str", "predict", "model_output")
THEIRS: dict[str, Argument] = dict.fromkeys(TEXT_ALIASES, OURS["response"]) | {
    "data_source": lambda problem, response: problem.source,
    "ground_truth": _ground_truth,
    "extra_info": lambda problem, response: deepcopy(Fields(problem.row).first("extra_info") or {}),
    "reward_input": _reward_input,
}
VERLS = ("data_source", "solution_str", "ground_truth", "extra_info")  # it passes all four, by name
# Each with an s is a list for a whole group.
PLURALS: dict[str, Argument] = {f"{name}s": argument for name, argument in THEIRS.items()}
TRLS = ("completions", "prompts", "completion_ids", "trainer_state")
# TRL's functions take the answer under their own dataset's name for it.
ANSWER_COLUMNS = ("answer", "solution", "ground_truth")


def trls_arguments(problem: Problem, responses: Sequence[Response], form: str | None) -> dict[str, Any]:
    """Every column as a list, beside the completions. Those are messages where TRL's would be, or as `form` says."""
    if form is None:
        fields = Fields(problem.row)
        form = "messages" if problem.has_images or isinstance(fields.first(*PROMPT), list) else "text"
    columns = dict.fromkeys(ANSWER_COLUMNS, problem.answer) if problem.answer is not None else {}
    columns |= {str(name): value for name, value in problem.row.items() if name not in ("prompt", "completion")}
    prompt = problem.messages if form == "messages" else "".join(turn["content"] for turn in problem.messages[-1:])
    return {name: [value] * len(responses) for name, value in columns.items()} | {
        "completions": [response.turns if form == "messages" else response.text for response in responses],
        "prompts": [prompt] * len(responses),
        "completion_ids": [list(map(int, response.token_ids)) for response in responses],
        "trainer_state": None,
    }
