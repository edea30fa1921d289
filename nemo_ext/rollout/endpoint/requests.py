"""Parses and validates the body of an OpenAI chat completion request.

Each field is obeyed, overridden by the recipe, ignored as harmless, or refused. Unknown fields are refused.
"""

from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError
from pydantic_core import from_json

from nemo_ext.data.sample import ImageRef, Message, Part, VideoRef
from nemo_ext.inference.interface import Sampling

MOST_CHOICES, MOST_STOPS = 128, 16

# Request fields that are ignored with a warning, each with the values that have no effect and so need no warning.
# Obeying any other value would sample from a different distribution than the one that the trainer computes.
_OVERRIDDEN: dict[str, tuple[Any, ...]] = {
    "seed": (),
    "min_p": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "parallel_tool_calls": (True,),
    "reasoning_effort": (),
    "verbosity": (),
}
# Request fields that are refused, unless they have one of these values, which have no effect.
_REFUSED: dict[str, tuple[Any, ...]] = {
    "logit_bias": ({},),
    "response_format": ({"type": "text"},),
    "top_logprobs": (0,),
    "modalities": (["text"],),
}
# Request fields that are ignored silently.
_HARMLESS = frozenset(
    "model user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention".split()
)


class RequestRefused(Exception):
    """Raised when the endpoint rejects a request. The client gets the message as an OpenAI-style HTTP error."""

    def __init__(self, message: str, code: str = "invalid_request", status: int = 400) -> None:
        super().__init__(message)
        self.code, self.status = code, status


class _Url(BaseModel):
    url: str


class _Text(BaseModel):
    type: Literal["text"]
    text: str


class _Image(BaseModel):
    type: Literal["image_url"]
    image_url: _Url | str


class _Video(BaseModel):
    type: Literal["video_url"]
    video_url: _Url | str


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    function: _Function


class _Message(BaseModel):
    """One message of a request, in OpenAI's format.

    Unknown keys are ignored, because clients send back whatever they received, with additions of their own.
    """

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Annotated[_Text | _Image | _Video, Field(discriminator="type")]] | None = None
    tool_calls: list[_ToolCall] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    name: str | None = None


class _Body(BaseModel):
    """The JSON body of a chat completion request. Fields that are not listed here are checked by `_overridden`."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    n: Annotated[int, Field(ge=1, le=MOST_CHOICES)] | None = None
    stop: str | Annotated[list[str], Field(max_length=MOST_STOPS)] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stream: bool | None = None
    stream_options: dict[str, Any] | None = None
    logprobs: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A validated chat completion request, reduced to what the endpoint obeys. Images and videos are data URIs."""

    messages: tuple[Message, ...]
    tools: list[dict[str, Any]] | None = None
    parses_tool_calls: bool = False  # whether tool calls in the reply are parsed and returned as `tool_calls`
    choices: int = 1  # how many replies to sample; OpenAI's `n`
    stop_strings: tuple[str, ...] = ()
    max_tokens: int | None = None
    streams: bool = False  # whether the response is sent as server-sent events
    streams_usage: bool = False  # whether the stream ends with the token counts
    wants_logprobs: bool = False
    overridden: tuple[str, ...] = ()  # the names of the fields whose requested values are ignored


def read_request(content: bytes, sampling: Sampling, template_options: dict[str, Any]) -> ChatRequest:
    """Parses the JSON body of a chat completion request. Raises `RequestRefused` if it is invalid or unsupported.

    `sampling` and `template_options` are the recipe's settings, which a request cannot change.
    """
    try:
        body = _Body.model_validate_json(content)
    except ValidationError as error:
        problem = error.errors(include_input=False)[-1]
        raise RequestRefused(f"{'.'.join(map(str, problem['loc'])) or 'the request'}: {problem['msg']:.300}") from None
    for name, value in (body.chat_template_kwargs or {}).items():
        if name not in template_options or template_options[name] != value:
            raise RequestRefused(f"chat_template_kwargs.{name:.60} must be set in the recipe's data.template_options")
    for tool in body.tools or ():
        if not isinstance(tool.get("function"), dict) or not isinstance(tool["function"].get("name"), str):
            raise RequestRefused("each tool must be a function with a name")
    stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
    return ChatRequest(
        messages=_with_one_system_message([_message(each) for each in body.messages]),
        tools=body.tools or None,
        parses_tool_calls=bool(body.tools) and body.tool_choice != "none",
        choices=body.n or 1,
        stop_strings=tuple(filter(None, stops)),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        streams=bool(body.stream),
        streams_usage=bool((body.stream_options or {}).get("include_usage")),
        wants_logprobs=bool(body.logprobs),
        overridden=_overridden(body, sampling),
    )


def _overridden(body: _Body, sampling: Sampling) -> tuple[str, ...]:
    """Returns the names of a chat completion request's fields that the recipe's settings override.

    Raises `RequestRefused` for unsupported fields.
    """
    neutral = _OVERRIDDEN | {
        "temperature": (sampling.temperature,),
        "top_p": (sampling.top_p,),
        "top_k": (sampling.top_k or -1, sampling.top_k),
    }
    names = [] if body.tool_choice in (None, "auto", "none") else ["tool_choice"]
    for name, value in (body.model_extra or {}).items():
        if value is None or name in _HARMLESS or value in (neutral | _REFUSED).get(name, ()):
            continue
        if name not in neutral:
            raise RequestRefused(f"{name:.60} is not supported, since the policy must be sampled as it is trained")
        names.append(name)
    return tuple(names)


def _with_one_system_message(messages: list[Message]) -> tuple[Message, ...]:
    """Merges the system messages at the start of a conversation into one.

    An agent may put its own system message before the dataset row's, and chat templates show only the first.
    """
    first, *others = messages
    while first.role == "system" and others and others[0].role == "system":
        first = Message("system", (*first.parts, "\n\n", *others.pop(0).parts))
    return (first, *others)


def _message(given: _Message) -> Message:
    content = [given.content] if isinstance(given.content, str) else given.content or []
    extras: dict[str, Any] = {}
    if given.tool_calls:
        extras["tool_calls"] = [tool_call(each.function.name, each.function.arguments) for each in given.tool_calls]
    if reasoning := given.reasoning_content or given.reasoning:
        extras["reasoning_content"] = reasoning
    if given.name:
        extras["name"] = given.name
    return Message("system" if given.role == "developer" else given.role, tuple(map(_part, content)), extras)


def tool_call(name: str, arguments: str | dict[str, Any]) -> dict[str, Any]:
    """Returns a tool call in the form that chat templates take, with its arguments parsed if they are valid JSON.

    Once they are parsed, the spacing that a client used in them no longer matters.
    """
    if isinstance(arguments, str):
        with suppress(ValueError):
            arguments = from_json(arguments or "{}")
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _part(given: str | _Text | _Image | _Video) -> Part:
    """Converts one part of a message's content. Raises `RequestRefused` for an image or video that is not a data
    URI.
    """
    if isinstance(given, str):
        return given
    if isinstance(given, _Text):
        return given.text
    place = given.image_url if isinstance(given, _Image) else given.video_url
    url = place if isinstance(place, str) else place.url
    if not url.startswith("data:"):
        raise RequestRefused(f"{given.type} must be a data URI: the endpoint reads no file, and fetches no address")
    return ImageRef(url) if isinstance(given, _Image) else VideoRef(url)
