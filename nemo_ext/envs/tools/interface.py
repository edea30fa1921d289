"""What comes back after one of the policy's turns."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, get_args

from PIL.Image import Image as Picture

from nemo_ext.data.image_files import as_rgb
from nemo_ext.envs.tools.footage import Footage
from nemo_ext.envs.tools.pictures import PictureSource, Shown

type RawContent = list[str | Picture | Footage]  # as a tool gives it
type Content = list[str | Shown]
FailureKind = Literal["malformed", "unknown_tool", "bad_arguments", "exception", "timeout", "no_room"]
FAILURE_KINDS = get_args(FailureKind)


class ToolFailure(Exception):
    """Its message is what the policy is told. The log gets `detail`, once for each `cause`."""

    def __init__(self, kind: FailureKind, message: str, cause: str = "", detail: str = "") -> None:
        super().__init__(message)
        self.kind, self.cause, self.detail = kind, cause, detail

    def __reduce__(self) -> tuple:
        return ToolFailure, (self.kind, str(self), self.cause, self.detail)


@dataclass
class CallRecord:
    """What rewards and metrics learn of a call."""

    name: str | None  # None where no tool could be made out
    arguments: dict[str, Any] = field(default_factory=dict)
    failure: FailureKind | None = None


@dataclass
class StepResult:
    """The reply to one turn."""

    observations: list[Content] = field(default_factory=list)  # a message each
    calls: list[CallRecord] = field(default_factory=list)
    is_done: bool = False
    answer: str | None = None  # in place of the last turn's text
    reward: float = 0.0


class Environment(Protocol):
    """One episode's counterpart."""

    role: str  # of its messages

    async def step(self, text: str, pictures: Sequence[PictureSource], is_last_turn: bool) -> StepResult:
        """Never raises: a failure is an observation and a record."""

    def refusal(self, reason: str) -> Content:
        """An error, as the policy is shown it."""

    def close(self) -> None:
        """The episode is over."""


def as_content(result: Any) -> RawContent:
    """Text, a picture or a video, a list with some in it, or anything that JSON can show."""
    if isinstance(result, Footage):
        return [result]
    if isinstance(result, Picture):
        if not result.width or not result.height:
            raise ValueError("the picture is empty")
        return [as_rgb(result)]
    if isinstance(result, list | tuple) and any(isinstance(item, Picture | Footage) for item in result):
        return [part for item in result for part in as_content(item)]
    return [result if isinstance(result, str) else json.dumps(result, ensure_ascii=False, default=str)]
