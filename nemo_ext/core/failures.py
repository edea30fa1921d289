"""The ways in which a call of a user's reward, tool, environment or agent can fail.

Users' code raises `Outage` or `QuotaExceeded` to say that a failure is not the policy's fault. Every failed call,
however it failed, is then described by a `Failure`. docs/failures.md has the rule for what is trained on.
"""

import email.utils
import math
import time
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

_MESSAGE_LENGTH = 300
_TRACE_FRAMES = 6


class Outage(Exception):
    """Raise this from a reward, tool, environment or agent when something that it relies on is down.

    The answer is then left out of training, and is not counted as wrong. If the outage lasts, the run saves and stops.
    """


class QuotaExceeded(Exception):
    """Raise this from a reward, tool, environment or agent when a service asks its callers to slow down.

    All calls of that code then pause, and the call is made again. `retry_after` is the seconds to pause for, or the
    text of an HTTP `Retry-After` header. Without a usable one, the pause grows with each attempt.
    """

    def __init__(self, retry_after: float | str | None = None) -> None:
        super().__init__(retry_after)
        self.retry_after = None if retry_after is None else _seconds_in(retry_after)


def _seconds_in(retry_after: float | str) -> float | None:
    """Returns the seconds to wait that a number or an HTTP date stands for, or None if it is neither."""
    with suppress(ValueError):
        return max(seconds, 0) if math.isfinite(seconds := float(retry_after)) else None
    with suppress(ValueError):
        return max(email.utils.parsedate_to_datetime(str(retry_after)).timestamp() - time.time(), 0)
    return None


class Kind(Enum):
    """How a call of users' code failed."""

    ERROR = auto()  # it raised an exception, or returned something unusable
    HANG = auto()  # it passed its deadline
    CRASH = auto()  # it ended its process
    LOOP = auto()  # an agent failed after the policy had run into a limit on the episode; always the policy's fault
    OUTAGE = auto()  # something outside was down; never the policy's fault
    QUOTA = auto()  # a service asked for a pause, after which the call is made again


@dataclass(frozen=True)
class Failure:
    """A failed call of users' code: how it failed, and why in words."""

    kind: Kind
    reason: str
    error_type: str = ""  # the name of the exception's class, if there was one
    trace: str = ""  # the exception's traceback
    retry_after: float | None = None  # for a quota, the seconds that the service asked to wait
    at: float = field(default_factory=time.monotonic, compare=False)  # when the driver learnt of it

    @classmethod
    def of(cls, error: BaseException) -> Self:
        """Describes an exception from users' code.

        Agent frameworks wrap the exceptions of the functions that they call, so an `Outage` or a `QuotaExceeded` also
        counts as the cause of another exception, or in an exception group.
        """
        trace = "".join(traceback.format_exception(error, limit=-_TRACE_FRAMES)).strip()
        error = next((each for each in _with_causes(error) if isinstance(each, Outage | QuotaExceeded)), error)
        name = type(error).__name__
        if isinstance(error, QuotaExceeded):
            return cls(Kind.QUOTA, "its quota is used up", name, retry_after=error.retry_after)
        reason = f"{name}: {error!s:.{_MESSAGE_LENGTH}}"
        if isinstance(error, Outage):  # raised on purpose, so its message says more than a traceback would
            return cls(Kind.OUTAGE, reason, name)
        return cls(Kind.ERROR, reason, name, trace)


@dataclass(frozen=True)
class CodeCall:
    """The record of one call of users' code on behalf of one answer, whether it failed or not."""

    code: str  # which code was called, as in "the tool zoom"
    failure: Failure | None = None
    # Whether the failure was an exception that the policy was shown, in an episode that went on to earn its own reward.
    was_shown: bool = False
    answer: int = 0  # the answer's index in its group


def _with_causes(error: BaseException, depth: int = 8) -> Iterator[BaseException]:
    """Yields an exception, and then its causes and the members of its group, to a depth that ends any cycle."""
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (error.__cause__, *members):
        if inner is not None and depth:
            yield from _with_causes(inner, depth - 1)
