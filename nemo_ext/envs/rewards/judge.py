"""The built-in reward `judge`: a model behind an OpenAI-compatible server. It only waits, so it runs in the driver."""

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
from nemo_ext.envs.rewards.judge_prompt import Malformed, judge_messages, picture_parts, reply_format, scores_in
from nemo_ext.envs.rewards.score import Score
from nemo_ext.envs.rewards.scores import JUDGE
from nemo_ext.envs.rewards.worker import Outcome

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds between attempts
_BUSY = (408, 409, 429)
_LOST_IN_A_ROW = 8  # beyond those in flight; the judge then counts as down for a while


class JudgeOptions(Section):
    """docs/rewards.md describes each."""

    base_url: str = Field(pattern=r"^https?://[^@\s]+$")
    model: str = Field(min_length=1)
    rubric: str = Field(min_length=1)
    api_key_env: str | None = None
    group: bool = False
    pictures: bool = True
    reference: bool = True
    reasons: bool = True
    structured: bool = True
    concurrency: PositiveInt = 32
    retries: NonNegativeInt = 5
    timeout: PositiveFloat = 120
    max_tokens: PositiveInt = 1024
    temperature: NonNegativeFloat | None = 0.0
    extra_body: dict[str, Any] = {}  # noqa: RUF012


def judge_options(settings: Reward) -> JudgeOptions:
    """Raises UserError, which repeats no value, since one might be a key."""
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
    """It has what `Rewards` asks of a `RewardFunction`. Its coroutines all run on one event loop."""

    name = path = JUDGE
    counts_tokens = reads_environment = False

    def __init__(self, settings: Reward) -> None:
        self._sources, self._options = settings.sources, judge_options(settings)
        self._lost_in_a_row, self._down_until, self._last_loss = 0, 0.0, ""

    def applies_to(self, source: str) -> bool:
        """Whether it scores the rows of this source."""
        return self._sources is None or source in self._sources

    def require_arguments(self, sample: Sample) -> None:
        """It can judge any row."""

    def check(self) -> None:
        """Raises unless the server answers, and takes the key."""
        import openai

        try:
            with openai.OpenAI(**self._connection(), max_retries=2) as client:
                client.models.list()
        except openai.APIError as error:
            if getattr(error, "status_code", 401) in (401, 403):  # any other status shows that a server is there
                raise UserError(
                    self._without_the_key(f"cannot use the judge at {self._options.base_url}: {error}")
                ) from None

    def open(self) -> None:
        """Before the first group."""
        import openai

        self._client = openai.AsyncOpenAI(**self._connection(), max_retries=0)
        self._slots = asyncio.Semaphore(self._options.concurrency)

    async def close(self) -> None:
        """After the last."""
        await self._client.close()

    async def score(self, problem: Problem, responses: Sequence[Response]) -> list[Outcome]:
        """A failure is given as its reason, and never as a score."""
        try:
            pictures = await asyncio.to_thread(
                lambda: picture_parts(problem.pictures()) if self._options.pictures else []
            )
        except UserError as error:
            return [str(error)] * len(responses)
        if not self._options.group:
            return [each for (each,) in await asyncio.gather(*(self._ask(problem, [r], pictures) for r in responses))]
        # Judges favour some places in a list, so the order is drawn, and alike in every run.
        order = list(range(len(responses)))
        random.Random(repr([response.text for response in responses])).shuffle(order)
        outcomes = await self._ask(problem, [responses[index] for index in order], pictures)
        return [outcomes[order.index(index)] for index in range(len(responses))]

    async def _ask(self, problem: Problem, responses: Sequence[Response], pictures: list[Any]) -> Sequence[Outcome]:
        import openai

        options = self._options
        messages = judge_messages(options.rubric, problem, responses, pictures, options.reference, options.reasons)
        async with self._slots:
            if time.monotonic() < self._down_until:
                return [f"the judge at {options.base_url} is down: {self._last_loss}"] * len(responses)
            for attempt in range(options.retries + 1):
                is_lost = False
                try:
                    scores = scores_in(await self._reply(messages, len(responses)), len(responses))
                except Malformed as error:
                    reason = str(error)
                except (TimeoutError, openai.APITimeoutError):
                    reason, is_lost = f"no reply within {options.timeout:g} seconds", True
                except openai.APIError as error:
                    status = getattr(error, "status_code", 500)
                    reason, is_lost = f"{self._without_the_key(str(error)):.300}", status >= 500 or status in _BUSY
                    if not is_lost:  # the same request would be refused again
                        break
                else:
                    self._lost_in_a_row = 0
                    return [Score(score, {"retries": attempt}) for score in scores]
                if is_lost and attempt < options.retries:
                    await asyncio.sleep(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.75, 1))
            reason = self._without_the_key(reason)
            self._note(is_lost, reason)
        return [f"the judge at {options.base_url} gave no score in {attempt + 1} attempts: {reason}"] * len(responses)

    async def _reply(self, messages: list[Any], answers: int) -> str:
        options = self._options
        settings: dict[str, Any] = {"max_completion_tokens": options.max_tokens, "extra_body": options.extra_body}
        if options.temperature is not None:
            settings["temperature"] = options.temperature
        if options.structured:
            settings["response_format"] = reply_format(answers, options.reasons)
        try:
            async with asyncio.timeout(options.timeout):  # the client's own is for each read
                completion = await self._client.chat.completions.create(
                    model=options.model, messages=messages, **settings
                )
            choice = completion.choices[0]
            text, refusal, ending = choice.message.content, choice.message.refusal, choice.finish_reason
        except (AttributeError, IndexError, TypeError, ValueError):
            raise Malformed("its reply is not a chat completion") from None
        if ending == "length":  # what it has so far may end in a quotation
            raise Malformed(f"its reply was cut off at max_tokens={options.max_tokens}")
        if refusal or not isinstance(text, str):
            raise Malformed(f"it declined to grade: {refusal or ending!s:.120}")
        return text

    def _note(self, is_lost: bool, reason: str) -> None:
        """Thousands of answers must not each wait out their retries for a server that has gone."""
        self._lost_in_a_row = self._lost_in_a_row + 1 if is_lost else 0
        if self._lost_in_a_row >= self._options.concurrency + _LOST_IN_A_ROW:
            self._down_until, self._last_loss = time.monotonic() + self._options.timeout, reason

    def _connection(self) -> dict[str, Any]:
        """Only a key that the recipe names is sent, so OPENAI_API_KEY never reaches another server by accident."""
        variable = self._options.api_key_env
        if variable and not os.environ.get(variable):
            raise UserError("the variable that the judge's api_key_env names is not set")
        key = os.environ[variable] if variable else "none"
        return {"base_url": self._options.base_url, "api_key": key, "timeout": self._options.timeout}

    def _without_the_key(self, text: str) -> str:
        """A server may repeat a key that it refuses."""
        key = os.environ.get(self._options.api_key_env or "")
        return text.replace(key, "[key]") if key else text
