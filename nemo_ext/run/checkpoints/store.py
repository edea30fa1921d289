"""A run's checkpoints on disk: finding them, committing one, and deciding which to keep."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, ValidationError

from nemo_ext.config.model import Lora
from nemo_ext.config.run import Checkpoint
from nemo_ext.core.errors import UserError
from nemo_ext.models.reading import WeightFiles
from nemo_ext.run.checkpoints.checksums import Damaged, verify_checksums, write_checksums
from nemo_ext.system.atomic import atomic_folder, remove, remove_leftovers
from nemo_ext.system.files import read_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 2  # version 1 held the batch in flight as finished groups, not as rows and a journal
STATE_FILE, ARRAYS_FILE, TENSORS, MODEL_FOLDER = "state.json", "state.safetensors", "tensors", "model"
MODEL_IDENTITY, LORA_IDENTITY = "the model at model.path", "model.lora"


class State(BaseModel):
    """Everything but tensors. The learning rate and every random draw follow from the seed and the step."""

    format_version: int = FORMAT_VERSION
    step: int
    score: float | None  # from this step's validation; higher is better
    identity: dict[str, Any]  # what must not change on resuming
    parts: dict[str, Any]  # the data stream's, the trainer's and the algorithm's own state
    base: str | None = None  # the model that the run started from, which adapters need
    expert_layout: str | None = None  # of that model

    @property
    def lora(self) -> Lora:
        """The adapters' settings when it was saved. The rank is 0 if there were none."""
        return Lora(**self.identity.get(LORA_IDENTITY) or {})

    def require_base(self, weights: WeightFiles, path: Path) -> None:
        """Raises UserError if it has adapters that were trained on other weights than these."""
        if self.lora.rank and weights.fingerprint() != self.identity[MODEL_IDENTITY]:
            raise UserError(f"the checkpoint's adapters were trained on {self.base}, and {path} is another model")

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        """Without a look at the checksums."""
        try:
            content = read_json(checkpoint / STATE_FILE)
        except UserError as error:
            raise Damaged(str(error)) from None
        if (version := content.get("format_version")) not in (1, FORMAT_VERSION):
            raise UserError(f"{checkpoint} has format version {version}, and this release reads 1 and {FORMAT_VERSION}")
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            raise Damaged(f"{checkpoint / STATE_FILE} is damaged: {error.errors()[0]['msg']}") from None


def list_checkpoints(run: Path) -> list[Path]:
    """Oldest first. Folders that were never committed have other names."""
    found = (path for path in (run / "checkpoints").glob("step-*") if re.fullmatch(r"step-\d+", path.name))
    return sorted(found, key=step_of)


def step_of(checkpoint: Path) -> int:
    """By its name."""
    return int(checkpoint.name.removeprefix("step-"))


def find_checkpoint(path: Path) -> Path:
    """A checkpoint as it is, or a run folder's newest."""
    if (path / STATE_FILE).exists() or (path / TENSORS / ".metadata").exists():
        return path
    for run in (path, path.parent if path.name == "checkpoints" else path):
        if found := list_checkpoints(run):
            return found[-1]
    raise UserError(f"{path} is neither a checkpoint nor a run folder that has one")


@contextmanager
def new_checkpoint(run: Path, step: int) -> Iterator[Path]:
    """Yields the folder to fill and `seal`."""
    remove_leftovers(run / "checkpoints")
    with atomic_folder(run / "checkpoints" / f"step-{step:06}") as folder:
        yield folder


def seal(folder: Path, state: State, hashes: dict[Path, str]) -> None:
    """Adds the state, and the checksums of all the files. Those whose hashes are given are not read again."""
    (folder / STATE_FILE).write_text(state.model_dump_json(), encoding="utf-8")
    write_checksums(folder, hashes)


def prune(run: Path, settings: Checkpoint) -> None:
    """Keeps the newest and the best. One that is visibly damaged is left alone, and stands in for no sound one."""
    states = {}
    for path in list_checkpoints(run):
        try:
            verify_checksums(path, only=lambda name: name == STATE_FILE)
            states[path] = State.read(path)
        except UserError as error:
            log.warning("%s. That checkpoint is passed over, and can be deleted", error)
    kept = set(list(states)[-settings.keep_last :])
    scores = {path: state.score for path, state in states.items() if state.score is not None}
    if settings.keep_best and scores:
        kept.add(max(reversed(scores), key=scores.__getitem__))
    for path in states.keys() - kept:
        remove(path)
