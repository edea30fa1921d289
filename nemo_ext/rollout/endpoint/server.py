"""The HTTP server of the OpenAI-compatible endpoint that agents call.

Each episode has its own API key, which allows only sampling replies for that episode. No route lists, reads or scores
episodes.
"""

import asyncio
import json
import logging
import secrets
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from nemo_ext.config.endpoint import EndpointSettings
from nemo_ext.core.errors import UserError
from nemo_ext.rollout.endpoint.episode import AgentEpisode, Prompt
from nemo_ext.rollout.endpoint.requests import RequestRefused, read_request
from nemo_ext.rollout.endpoint.responses import MODEL, chunks, completion
from nemo_ext.system.coroutines import cancel
from nemo_ext.system.processes import allow_many_open_files

log = logging.getLogger(__name__)

# While a slow reply is being sampled, filler is sent at this interval so that the client does not time out.
HEARTBEAT_SECONDS = 5.0
_BACKLOG = 8192
# Longer than clients keep an idle connection, so that the server never closes one that a client is about to use.
_IDLE_CONNECTION_SECONDS = 3600
_EVERY_ADDRESS = ("0.0.0.0", "::")


class EpisodeAccess:
    """An agent's access to the chat endpoint for one episode: its URL and API key, and the replies being sampled."""

    def __init__(self, episode: AgentEpisode, base_url: str, on_close: Callable[[str], object]) -> None:
        self.episode, self.base_url, self.api_key = episode, base_url, f"sk-{secrets.token_urlsafe(32)}"
        self.error: BaseException | None = None  # an inference engine's error, for the run to raise, not the agent
        self._on_close, self._answering = on_close, set[asyncio.Task[Any]]()
        self._replied_at = time.monotonic()

    @property
    def idle_since(self) -> float | None:
        """The `time.monotonic` time of the agent's last reply, or None while it is waiting for one.

        Before the first request, this is the time at which the key was issued.
        """
        return None if self._answering else self._replied_at

    def begin_answering(self, prompt: Prompt) -> asyncio.Task[dict[str, Any]]:
        """Starts sampling the replies to a prompt, and returns the task that gives the chat completion.

        The task continues if the client disconnects, and is cancelled when the episode ends.
        """

        async def answer() -> dict[str, Any]:
            return completion(await self.episode.answer(prompt), self.episode.rules.chat.tokenizer)

        task = asyncio.create_task(answer())
        self._answering.add(task)
        task.add_done_callback(self._on_answered)
        return task

    def close(self) -> None:
        """Revokes the API key, ends the episode, and cancels the replies that are still being sampled."""
        self._on_close(self.api_key)
        self.episode.end()
        for task in self._answering:
            task.cancel()

    def _on_answered(self, task: asyncio.Task[Any]) -> None:
        self._answering.discard(task)
        self._replied_at = time.monotonic()
        if not task.cancelled() and not isinstance(task.exception(), RequestRefused):
            self.error = self.error or task.exception()


class _Server(uvicorn.Server):
    """A uvicorn server that installs no signal handlers."""

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leaves signals alone, because the training run handles them itself."""
        return nullcontext()


class Endpoint:
    """An HTTP server that answers agents' OpenAI chat completion requests by sampling from the policy.

    It listens at `base_url` inside an `async with` block, and serves on that block's event loop. `open` issues the API
    key for an episode.
    """

    def __init__(self, settings: EndpointSettings, template_options: dict[str, Any]) -> None:
        self._settings, self._template_options = settings, template_options
        self._open: dict[str, EpisodeAccess] = {}
        self._warned_of: set[str] = set()

    async def __aenter__(self) -> Self:
        host, port = self._settings.host, self._settings.port
        allow_many_open_files()
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise UserError(f"the endpoint cannot listen on {host}:{port}: {error.strerror}") from None
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # without this, each response body waits 40 ms
        name = socket.gethostname() if host in _EVERY_ADDRESS else f"[{host}]" if ":" in host else host
        self.base_url = f"http://{name}:{listener.getsockname()[1]}/v1"

        routes = [Route("/v1/chat/completions", self._complete, methods=["POST"]), Route("/v1/models", self._models)]
        handlers = dict.fromkeys((RequestRefused, HTTPException, ClientDisconnect), _refuse)
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers=handlers),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            backlog=_BACKLOG,
            timeout_keep_alive=_IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=1,
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))
        return self

    async def __aexit__(self, *_: object) -> None:
        for access in list(self._open.values()):
            access.close()
        self._server.should_exit = True
        try:
            await self._serving
        finally:
            await cancel([self._serving])

    def open(self, episode: AgentEpisode) -> EpisodeAccess:
        """Issues a new API key for an episode. Requests with the key go to that episode until the result is closed."""
        access = EpisodeAccess(episode, self.base_url, lambda key: self._open.pop(key, None))
        self._open[access.api_key] = access
        return access

    def _access_of(self, request: Request) -> EpisodeAccess:
        """Returns the record of the running episode whose API key an agent's HTTP request carries.

        Raises `RequestRefused` if there is none.
        """
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or key not in self._open:
            raise RequestRefused("the key is wrong, or its episode has ended", "invalid_api_key", 401)
        return self._open[key]

    async def _models(self, request: Request) -> Response:
        self._access_of(request)
        model = {"id": MODEL, "object": "model", "created": 0, "owned_by": "nemo-ext"}
        return _json({"object": "list", "data": [model]})

    async def _complete(self, request: Request) -> Response:
        """Handles `POST /v1/chat/completions`."""
        access = self._access_of(request)
        episode = access.episode
        try:
            body = await self._body_of(request, episode.given_bytes)
            asked = read_request(body, episode.rules.sampling, self._template_options)
            prompt = await episode.prepare(asked)
        except RequestRefused as refusal:
            episode.refusals += 1
            self._warn_once(refusal.code, f"The endpoint refused a request: {refusal}. Further ones are only counted")
            raise
        for name in asked.overridden:
            self._warn_once(name, f"The agent's {name} is overridden: the recipe decides how the policy is sampled")

        answering = self._access_of(request).begin_answering(prompt)
        await asyncio.wait([answering], timeout=HEARTBEAT_SECONDS)
        if asked.streams:
            return StreamingResponse(_events(answering, asked.streams_usage), media_type="text/event-stream")
        if answering.done():
            return _json(_result(answering))
        return StreamingResponse(_late_json(answering), media_type="application/json")

    async def _body_of(self, request: Request, given_bytes: int) -> bytes:
        """Reads a request's body. Raises `RequestRefused` as soon as it exceeds `endpoint.max_request_mb`.

        The `given_bytes` of the row's own images and videos do not count, since the agent did not choose those.
        """
        limit = self._settings.max_request_mb
        too_large = RequestRefused(
            f"the request is larger than endpoint.max_request_mb={limit:g}", "request_too_large", 413
        )
        if int(request.headers.get("content-length", 0)) - given_bytes > limit * 2**20:
            raise too_large
        body = bytearray()
        async for piece in request.stream():
            body += piece
            if len(body) - given_bytes > limit * 2**20:
                raise too_large
        return bytes(body)

    def _warn_once(self, cause: str, message: str) -> None:
        if cause not in self._warned_of:
            self._warned_of.add(cause)
            log.warning("%s", message)


def _result(answering: asyncio.Task[dict[str, Any]]) -> dict[str, Any]:
    """Returns the chat completion from a finished sampling task.

    Raises `RequestRefused` if the task failed or was cancelled.
    """
    if answering.cancelled() or answering.exception():
        raise RequestRefused("the episode has ended", "invalid_api_key", 401)
    return answering.result()


async def _heartbeats(answering: asyncio.Task[Any], beat: str) -> AsyncIterator[str]:
    """Yields the filler text `beat` at intervals until a reply has been sampled, so that the HTTP client does not time
    out.
    """
    while not answering.done():
        yield beat
        await asyncio.wait([answering], timeout=HEARTBEAT_SECONDS)


async def _late_json(answering: asyncio.Task[dict[str, Any]]) -> AsyncIterator[str]:
    """Yields the JSON body of a slow response: spaces while it is being sampled, then the completion or an error."""
    async for beat in _heartbeats(answering, " "):
        yield beat
    try:
        yield json.dumps(_result(answering))
    except RequestRefused as refusal:
        yield json.dumps(_error(refusal))


async def _events(answering: asyncio.Task[dict[str, Any]], with_usage: bool) -> AsyncIterator[str]:
    """Yields a streamed response as server-sent events: comments while it is being sampled, then all of its chunks."""
    async for beat in _heartbeats(answering, ":\n\n"):
        yield beat
    try:
        events = list(chunks(_result(answering), with_usage))
    except RequestRefused as refusal:
        events = [_error(refusal)]
    yield "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"


async def _refuse(request: Request, error: Exception) -> Response:
    """Turns a refusal, an unknown route or a client's disconnection into an OpenAI-style error response."""
    if isinstance(error, HTTPException):
        error = RequestRefused(
            "only POST /v1/chat/completions and GET /v1/models are served", "not_found", error.status_code
        )
    refusal = error if isinstance(error, RequestRefused) else RequestRefused("the request ended early")
    return _json(_error(refusal), refusal.status)


def _error(refusal: RequestRefused) -> dict[str, Any]:
    return {"error": {"message": str(refusal), "type": "invalid_request_error", "param": None, "code": refusal.code}}


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")
