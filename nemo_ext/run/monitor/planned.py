"""Stores `nemo-ext plan`'s estimate of a step's time in the run folder, for the report to show beside the real time."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from nemo_ext.core.errors import UserError
from nemo_ext.system.atomic import write_atomically

_FILE = ".planned-step.json"


class PlannedStep(BaseModel):
    """The estimated duration of each phase of a training step, and the assumptions behind the estimate."""

    format_version: Literal[1] = 1
    phases: dict[str, float]  # seconds, by the phase's name
    assumptions: list[str]  # as text for the user

    def write(self, run: Path) -> None:
        """Writes the estimate of a training step's duration to the run folder, replacing any earlier one."""
        write_atomically(run / _FILE, self.model_dump_json())

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """Reads the estimate of a training step's duration from a run folder.

        Returns None if the run has not finished, or is of an earlier release.
        """
        if not (run / _FILE).exists():
            return None
        try:
            return cls.model_validate_json((run / _FILE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{run / _FILE} is damaged, or from a later release: {error.errors()[0]['msg']}") from None
