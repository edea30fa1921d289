"""What a snapshot file holds."""

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from nemo_ext.core.errors import UserError

FOLDER = "snapshots"
TRAINING, VALIDATION = "step-", "validation-"  # how the names of the two kinds begin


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


class ValidationSnapshot(BaseModel):
    """The answers to the first held-out rows at one step."""

    format_version: Literal[1] = 1
    step: int
    rows: dict[str, Group]  # by a hash of the row and its pictures, which is the same in every run that has the row
    pictures: dict[str, str]


def snapshot_files(run: Path, prefix: str = TRAINING) -> dict[int, Path]:
    """By step, earliest first."""
    found = {path.stem.removeprefix(prefix): path for path in (run / FOLDER).glob(f"{prefix}*.json")}
    return dict(sorted((int(number), path) for number, path in found.items() if number.isdecimal()))


def read_snapshot[T: BaseModel](path: Path, kind: type[T]) -> T:
    """Raises UserError for a file that is not of that kind."""
    try:
        return kind.model_validate_json(path.read_bytes())
    except ValidationError as error:
        raise UserError(f"{path} is damaged, or from a later release: {error.errors()[0]['msg']}") from None
