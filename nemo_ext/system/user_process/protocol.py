"""The messages between a process that hosts users' code and its parent. Each is sent as a pickle, after its length."""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any, BinaryIO, NamedTuple

_LENGTH_BYTES = 8


class Start(NamedTuple):
    """The parent's first message. The child answers with None once it is ready, or with a `Failure`."""

    build: Callable[[], Any]  # loads the user's code, and returns the object whose methods the parent calls
    is_serial: bool  # whether calls run one at a time in the main thread, instead of together on an event loop


class Call(NamedTuple):
    """The parent's request to call a method of the hosted object. The child answers with a `Reply`."""

    number: int
    method: str
    arguments: tuple[Any, ...]


class Share(NamedTuple):
    """A large argument that the following calls have in common, so that it is sent once for them all."""

    value: Any


class Shared:
    """Stands in a call's arguments for the value of the last `Share`."""


class Expire(NamedTuple):
    """The parent's request to end a call. The child answers with `Expired` or `Delayed`, unless it has replied."""

    number: int
    timeout: float | None  # the seconds that the call was allowed; None if its result is no longer wanted


class Reply(NamedTuple):
    """The child's answer to a `Call`."""

    number: int
    outcome: Any  # what the method returned, or a `Failure`


class Expired(NamedTuple):
    """The child's confirmation that it has ended a call."""

    number: int


class Delayed(NamedTuple):
    """The child's request for more time for a call, which other calls held up by blocking the event loop."""

    number: int
    seconds: float


def encode(message: object) -> bytes:
    """Returns the bytes to send for a message."""
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def read(stream: BinaryIO) -> Any:
    """Waits for the next message on a blocking stream. Raises EOFError if the stream has closed."""
    return pickle.loads(stream.read(int.from_bytes(stream.read(_LENGTH_BYTES))))


async def receive(stream: asyncio.StreamReader) -> Any:
    """Awaits the next message on an asyncio stream. Raises EOFError if the stream has closed."""
    return pickle.loads(await stream.readexactly(int.from_bytes(await stream.readexactly(_LENGTH_BYTES))))
