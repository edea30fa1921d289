"""The built-in reward `judge`, which has a model behind an OpenAI-compatible server grade the responses.

The judge only waits for the server, so it runs in the driver and not in a reward worker process.
"""

import asyncio
import os
import random
import time
from collections.abc import Sequence
from typing import Any

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from nemo_ext.config.rewards import Reward
from nemo_ext.config.section import Section
from nemo_ext.core.errors import UserError
from nemo_ext.data.sample import Sample
from nemo_ext.envs.rewards.arguments import Problem, Response
from nemo_ext.envs.rewards.judge_prompt import (
    MalformedJudgeReply,
    judge_messages,
    parse_judge_scores,
    picture_parts,
    reply_format,
)
from nemo_ext.envs.rewards.score import Score
from nemo_ext.envs.rewards.scores import JUDGE
from nemo_ext.envs.rewards.worker import Outcome

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds between attempts
_BUSY = (408, 409, 429)  # the HTTP statuses below 500 that are worth a retry
# The server counts as down for a while once `concurrency` plus this many requests in a row have gone unanswered.
_UNANSWERED_MARGIN = 8


class JudgeOptions(Section):
    """The options of the LLM judge reward: its server, model, rubric and request settings. See docs/rewards.md."""

    base_url: str = Field(pattern=r"^https?://[^@\s]+$")
    model: str = Field(min_length=1)
    rubric: str = Field(min_length=1)
    api_key_env: str | None = None  # the environment variable that holds the API key
    group: bool = False  # grade a whole group in one request
    pictures: bool = True  # show the prompt's images
    reference: bool = True  # show the true answer
    reasons: bool = True  # ask for a reason before the scores
    structured: bool = True  # constrain the reply with a JSON schema
    concurrency: PositiveInt = 32
    retries: NonNegativeInt = 5
    timeout: PositiveFloat = 120
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat | None = 0.0
    extra_body: dict[str, Any] = {}  # noqa: RUF012


def judge_options(settings: Reward) -> JudgeOptions:
    """Validates and returns the LLM judge's options from its entry in a recipe's rewards.

    Raises UserError if they are invalid. The message never repeats a value, since that might be an API key.
    """
    if "api_key" in settings.options:
        raise UserError(
            "a judge's key would be stored with the recipe; export it, and name the variable in api_key_env"
        )
    try:
        return JudgeOptions.model_validate(settings.options)
    except ValidationError as error:
        problem = error.errors()[0]
        raise UserError(f"the judge's option {'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None


class Judge:
    """A reward that asks an LLM behind an OpenAI-compatible server to grade responses by a rubric.

    It shares enough of the interface of `RewardFunction` for `Rewards` to list the two together. All its coroutines
    must run on the same event loop.
    """

    name = path = JUDGE
    counts_tokens = reads_environment = False

    def __init__(self, settings: Reward) -> None:
        self._sources, self._options = settings.sources, judge_options(settings)
        self.is_task = settings.may_be_task
        self._unanswered_in_a_row, self._down_until, self._last_failure = 0, 0.0, ""

    def applies_to(self, source: str) -> bool:
        """Whether this judge scores rows from the data source `source`."""
        return self._sources is None or source in self._sources

    def require_arguments(self, sample: Sample) -> None:
        """Does nothing, because a judge can grade any row and requires no particular column."""

    def check(self) -> None:
        """Raises UserError unless the judge's server can be reached and accepts the API key."""
        import openai

        try:
            with openai.OpenAI(**self._client_arguments(), max_retries=2) as client:
                client.models.list()
        except openai.APIError as error:
            if getattr(error, "status_code", 401) in (401, 403):  # any other status shows that a server is there
                raise UserError(
                    self._without_the_key(f"cannot use the judge at {self._options.base_url}: {error}")
                ) from None

    def open(self) -> None:
        """Creates the client for the judge's server. Call this before the first `score`."""
        import openai

        self._client = openai.AsyncOpenAI(**self._client_arguments(), max_retries=0)
        self._slots = asyncio.Semaphore(self._options.concurrency)

    async def close(self) -> None:
        """Closes the client for the judge's server. Call this after the last `score`."""
        await self._client.close()

    async def score(self, problem: Problem, responses: Sequence[Response]) -> list[Outcome]:
        """Has the judge grade a group of responses, and returns a score from 0 to 1 for each.

        A response that could not be graded gets the reason as a string, and never a score. With the option `group`, one
        request holds all the responses. Otherwise each has its own request.
        """
        try:
            pictures = await asyncio.to_thread(
                lambda: picture_parts(problem.pictures()) if self._options.pictures else []
            )
        except UserError as error:
            return [str(error)] * len(responses)
        if not self._options.group:
            return [each for (each,) in await asyncio.gather(*(self._ask(problem, [r], pictures) for r in responses))]
        # Judges favour some positions in a list, so shuffle the responses. Their text is the seed, for reproducibility.
        order = list(range(len(responses)))
        random.Random(repr([response.text for response in responses])).shuffle(order)
        outcomes = await self._ask(problem, [responses[index] for index in order], pictures)
        return [outcomes[order.index(index)] for index in range(len(responses))]

    async def _ask(self, problem: Problem, responses: Sequence[Response], pictures: list[Any]) -> Sequence[Outcome]:
        """Has the LLM judge grade the responses in one request, and returns their scores or why it failed.

        A malformed reply is retried at once. A timeout, or a busy or failing server, is retried with exponential
        backoff.
        """
        import openai

        options = self._options
        messages = judge_messages(options.rubric, problem, responses, pictures, options.reference, options.reasons)
        async with self._slots:
            if time.monotonic() < self._down_until:
                return [f"the judge at {options.base_url} is down: {self._last_failure}"] * len(responses)
            for attempt in range(options.retries + 1):
                is_unanswered = False
                try:
                    scores = parse_judge_scores(await self._reply(messages, len(responses)), len(responses))
                except MalformedJudgeReply as error:
                    reason = str(error)
                except (TimeoutError, openai.APITimeoutError):
                    reason, is_unanswered = f"no reply within {options.timeout:g} seconds", True
                except openai.APIError as error:
                    status = getattr(error, "status_code", 500)
                    reason, is_unanswered = (
                        f"{self._without_the_key(str(error)):.300}",
                        status >= 500 or status in _BUSY,
                    )
                    if not is_unanswered:  # the same request would be refused again
                        break
                else:
                    self._unanswered_in_a_row = 0
                    return [Score(score, {"retries": attempt}) for score in scores]
                if is_unanswered and attempt < options.retries:
                    await asyncio.sleep(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.75, 1))
            reason = self._without_the_key(reason)
            self._record_failure(is_unanswered, reason)
        return [f"the judge at {options.base_url} gave no score in {attempt + 1} attempts: {reason}"] * len(responses)

    async def _reply(self, messages: list[Any], answers: int) -> str:
        """Sends one chat completion request to the LLM judge, and returns the reply's text.

        Raises `MalformedJudgeReply` if the reply is unusable.
        """
        options = self._options
        settings: dict[str, Any] = {"max_completion_tokens": options.max_tokens, "extra_body": options.extra_body}
        if options.temperature is not None:
            settings["temperature"] = options.temperature
        if options.structured:
            settings["response_format"] = reply_format(answers, options.reasons)
        try:
            async with asyncio.timeout(options.timeout):  # the client's own timeout applies only to each read
                completion = await self._client.chat.completions.create(
                    model=options.model, messages=messages, **settings
                )
            choice = completion.choices[0]
            text, refusal, ending = choice.message.content, choice.message.refusal, choice.finish_reason
        except (AttributeError, IndexError, TypeError, ValueError):
            raise MalformedJudgeReply("its reply is not a chat completion") from None
        if ending == "length":  # a truncated reply may end with scores that it only quotes
            raise MalformedJudgeReply(f"its reply was cut off at max_tokens={options.max_tokens}")
        if refusal or not isinstance(text, str):
            raise MalformedJudgeReply(f"it declined to grade: {refusal or ending!s:.120}")
        return text

    def _record_failure(self, is_unanswered: bool, reason: str) -> None:
        """Counts a request to the LLM judge that failed every attempt, and marks its server down after too many in a
        row.

        While it is down, requests fail at once. Otherwise thousands of responses would each wait through their retries.
        """
        self._unanswered_in_a_row = self._unanswered_in_a_row + 1 if is_unanswered else 0
        if self._unanswered_in_a_row >= self._options.concurrency + _UNANSWERED_MARGIN:
            self._down_until, self._last_failure = time.monotonic() + self._options.timeout, reason

    def _client_arguments(self) -> dict[str, Any]:
        """Returns the arguments for the OpenAI client: the server's URL, the API key and the timeout.

        Only a key whose variable the recipe names is sent, so OPENAI_API_KEY never reaches another server by accident.
        """
        variable = self._options.api_key_env
        if variable and not os.environ.get(variable):
            raise UserError("the variable that the judge's api_key_env names is not set")
        key = os.environ[variable] if variable else "none"
        return {"base_url": self._options.base_url, "api_key": key, "timeout": self._options.timeout}

    def _without_the_key(self, text: str) -> str:
        """Redacts the API key from an error message, since a server may repeat a key that it rejects."""
        key = os.environ.get(self._options.api_key_env or "")
        return text.replace(key, "[key]") if key else text
