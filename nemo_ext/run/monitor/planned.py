"""The step that `nemo-ext plan` expected, kept in the run folder for the report."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from nemo_ext.core.errors import UserError
from nemo_ext.system.atomic import write_atomically

_FILE = ".planned-step.json"


class PlannedStep(BaseModel):
    """Seconds by phase, and what the estimate assumed."""

    format_version: Literal[1] = 1
    phases: dict[str, float]
    assumptions: list[str]

    def write(self, run: Path) -> None:
        """Replaces any earlier one."""
        write_atomically(run / _FILE, self.model_dump_json())

    @classmethod
    def read(cls, run: Path) -> Self | None:
        """None for a run that has not finished, or that an earlier release made."""
        if not (run / _FILE).exists():
            return None
        try:
            return cls.model_validate_json((run / _FILE).read_bytes())
        except ValidationError as error:
            raise UserError(f"{run / _FILE} is damaged, or from a later release: {error.errors()[0]['msg']}") from None
