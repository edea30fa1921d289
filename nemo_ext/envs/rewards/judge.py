"""The built-in reward `judge`, which has a model behind an OpenAI-compatible server grade the responses.

The judge is an ordinary async reward function. It uses only the arguments, settings and exceptions that a user's does.
"""

import asyncio
import logging
import os
import random
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from PIL.Image import Image as Picture
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, ValidationError

from nemo_ext.config.rewards import Reward
from nemo_ext.config.section import Section
from nemo_ext.core.errors import UserError
from nemo_ext.core.failures import Outage, QuotaExceeded
from nemo_ext.envs.rewards.judge_prompt import (
    MalformedJudgeReply,
    judge_messages,
    parse_judge_scores,
    picture_parts,
    reply_format,
)

log = logging.getLogger(__name__)

JUDGE = "judge"

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 30.0  # seconds between attempts
_BUSY = (408, 409)  # the HTTP statuses below 500 that are worth a retry
_NO_ACCESS = (401, 402, 403, 404)  # the statuses that no answer can cause

type _Messages = list[dict[str, str]]
type _Grade = dict[str, float]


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


def as_own_reward(entry: Reward) -> Reward:
    """Rewrites a recipe's entry for the judge as the entry that a user would write for the functions below."""
    options = judge_options(entry)
    every_attempt = (options.retries + 1) * (options.timeout + _LONGEST_PAUSE)
    return entry.model_copy(
        update={
            "function": f"{__name__}:{(judge_group if options.group else judge_answer).__name__}",
            "options": {"options": options} | ({} if options.pictures else {"prompt_images": ()}),
            "concurrency": entry.concurrency or options.concurrency,
            "timeout": entry.timeout or every_attempt,
        }
    )


async def judge_answer(
    response: str,
    messages: _Messages,
    prompt_messages: _Messages,
    prompt_images: Sequence[Picture],
    options: JudgeOptions,
    answer: str | None = None,
) -> _Grade:
    """The reward function that has the judge grade one response, from 0 to 1."""
    (grade,) = await judge_group([response], [messages], prompt_messages, prompt_images, options, answer)
    return grade


async def judge_group(
    responses: list[str],
    conversations: list[_Messages],
    prompt_messages: _Messages,
    prompt_images: Sequence[Picture],
    options: JudgeOptions,
    answer: str | None = None,
) -> list[_Grade]:
    """The reward function that has the judge grade all of a group's responses in one request, each from 0 to 1."""
    turns = [messages[len(prompt_messages) :] for messages in conversations]
    shown = [own if len(own) > 1 else text for text, own in zip(responses, turns, strict=True)]
    # Judges favour some positions in a list, so shuffle the responses. Their text is the seed, for reproducibility.
    order = list(range(len(responses)))
    random.Random(repr(responses)).shuffle(order)
    pictures = await asyncio.to_thread(picture_parts, prompt_images) if prompt_images else []
    reference = answer if options.reference else None
    request = judge_messages(
        options.rubric, prompt_messages, reference, [shown[index] for index in order], pictures, options.reasons
    )
    if (key := options.model_dump_json()) not in _clients:
        _clients[key] = _Client(options)
    scores, retries = await _clients[key].grade(request, len(responses))
    return [{"score": scores[order.index(index)], "retries": retries} for index in range(len(responses))]


def check_judge(entry: Reward) -> None:
    """Has the judge grade a made-up answer, and raises UserError if it cannot.

    That finds a wrong address, key or model, and a setting that the server refuses, before any answer is sampled.
    """
    options = judge_options(entry)
    question = [{"role": "user", "content": "What is two plus two?"}]
    request = judge_messages(options.rubric, question, "4", ["4"], [], options.reasons)

    async def grade() -> None:
        client = _Client(options)
        try:
            await client.grade(request, 1)
        finally:
            await client.close()
        if client.longest_limit > options.max_tokens:
            log.warning(
                "The judge's reply was cut off at max_tokens=%d. Such requests are repeated with a higher limit; "
                "set max_tokens to %d or more to save them",
                options.max_tokens,
                client.longest_limit,
            )

    try:
        with ThreadPoolExecutor(1) as thread, suppress(QuotaExceeded):  # this thread may have an event loop already
            thread.submit(asyncio.run, grade()).result()
    except (Outage, NoGrade) as error:
        raise UserError(f"cannot use the judge: {error}") from None


class NoGrade(Exception):
    """Raised when the judge's server works, but refuses a request or keeps giving unusable replies to it."""


class _CutOff(MalformedJudgeReply):
    """Raised when the judge's reply has reached the limit on its tokens."""


class _Client:
    """The connection to an LLM judge's server, with its retries. Use it on one event loop."""

    def __init__(self, options: JudgeOptions) -> None:
        import openai

        # Only a key whose variable the recipe names is sent, so OPENAI_API_KEY never reaches another server.
        self._key = os.environ.get(options.api_key_env or "")
        if options.api_key_env and not self._key:
            raise UserError("the variable that the judge's api_key_env names is not set")
        self._options, self.longest_limit = options, options.max_tokens
        self._client = openai.AsyncOpenAI(
            base_url=options.base_url, api_key=self._key or "none", timeout=options.timeout, max_retries=0
        )

    async def close(self) -> None:
        """Closes the connections to the server."""
        await self._client.close()

    async def grade(self, request: list[Any], answers: int) -> tuple[list[float], int]:
        """Sends a request for the scores of `answers` responses, and returns them with the number of retries.

        An unusable reply is asked for again at once, with twice the tokens if it was cut off. A server that is down or
        busy is tried again with exponential backoff. Raises `QuotaExceeded`, `Outage` or `NoGrade`.
        """
        import openai

        options, limit = self._options, self._options.max_tokens
        for attempt in range(options.retries + 1):
            failure: type[Exception] = Outage
            try:
                return parse_judge_scores(await self._reply(request, answers, limit), answers), attempt
            except MalformedJudgeReply as error:
                failure, reason = NoGrade, str(error)
                limit *= 2 if isinstance(error, _CutOff) else 1
                self.longest_limit = max(self.longest_limit, limit)
                continue
            except (TimeoutError, openai.APITimeoutError):
                reason = f"no reply within {options.timeout:g} seconds"
            except openai.APIError as error:
                reason, status = str(error), getattr(error, "status_code", 500)
                # OpenAI reports an account without credit as a quota, but no pause mends that.
                if isinstance(error, openai.RateLimitError) and error.code != "insufficient_quota":
                    raise QuotaExceeded(error.response.headers.get("retry-after")) from None
                if status < 500 and status not in _BUSY:  # the same request would be refused again
                    failure = Outage if status in (*_NO_ACCESS, 429) else NoGrade
                    break
            if attempt < options.retries:
                await asyncio.sleep(min(_FIRST_PAUSE * 2**attempt, _LONGEST_PAUSE) * random.uniform(0.75, 1))
        reason = reason.replace(self._key, "[key]") if self._key else reason  # a server may repeat a wrong key
        raise failure(f"the judge at {options.base_url} gave no score in {attempt + 1} attempts: {reason:.300}")

    async def _reply(self, request: list[Any], answers: int, limit: int) -> str:
        """Sends one chat completion request for at most `limit` tokens, and returns the reply's text.

        Raises `MalformedJudgeReply` if the reply is unusable.
        """
        options = self._options
        settings: dict[str, Any] = {"max_completion_tokens": limit, "extra_body": options.extra_body}
        if options.temperature is not None:
            settings["temperature"] = options.temperature
        if options.structured:
            settings["response_format"] = reply_format(answers, options.reasons)
        try:
            async with asyncio.timeout(options.timeout):  # the client's own timeout applies only to each read
                completion = await self._client.chat.completions.create(
                    model=options.model, messages=request, **settings
                )
            choice = completion.choices[0]
            text, refusal, ending = choice.message.content, choice.message.refusal, choice.finish_reason
        except (AttributeError, IndexError, TypeError, ValueError):
            raise MalformedJudgeReply("its reply is not a chat completion") from None
        if ending == "length":  # a truncated reply may end with scores that it only quotes
            raise _CutOff(f"its reply was cut off at {limit} tokens")
        if refusal or not isinstance(text, str):
            raise MalformedJudgeReply(f"it declined to grade: {refusal or ending!s:.120}")
        return text


_clients: dict[str, _Client] = {}  # by their options, so that a process keeps its connections between calls
