"""What a snapshot file holds."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel

FOLDER = "snapshots"


class Stretch(BaseModel):
    """Tokens that all carry loss, or all do not. A picture stands between each two texts."""

    is_target: bool
    texts: list[str]
    pictures: list[str]


class Answer(BaseModel):
    """What followed a prompt, and how it scored."""

    stretches: list[Stretch]
    reward: float | None
    advantage: float | None
    truncated: bool


class Group(BaseModel):
    """One prompt, with the answers that are shown for it."""

    name: str
    size: int
    prompt: list[Stretch]
    answers: list[Answer]


class Snapshot(BaseModel):
    """One step's sample groups, their pictures and the experts' load."""

    format_version: Literal[1] = 1
    step: int
    groups: list[Group]
    pictures: dict[str, str]  # WebP in base64
    expert_load: list[list[int]]  # tokens by layer and expert


def snapshot_files(run: Path) -> dict[int, Path]:
    """By step, earliest first."""
    found = {path.stem.removeprefix("step-"): path for path in (run / FOLDER).glob("step-*.json")}
    return dict(sorted((int(number), path) for number, path in found.items() if number.isdecimal()))
