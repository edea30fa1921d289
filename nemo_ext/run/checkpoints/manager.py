"""Decides when a run saves, and puts it back where it was."""

import copy
import json
import logging
import math
import os
import time
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from safetensors.numpy import load_file, save

from nemo_ext.config.model import Model
from nemo_ext.config.run import Checkpoint
from nemo_ext.core.errors import RunError, Suspended, UserError
from nemo_ext.data.rows import BadRow
from nemo_ext.run.checkpoints.integrity import whole_state
from nemo_ext.run.checkpoints.run_folder import finished_at, retire_exports
from nemo_ext.run.checkpoints.store import (
    ARRAYS_FILE,
    TENSORS,
    State,
    list_checkpoints,
    prune,
    step_of,
)
from nemo_ext.run.checkpoints.writing import PendingCheckpoint
from nemo_ext.system import stopping
from nemo_ext.system.atomic import write_atomically
from nemo_ext.system.files import first_json_line
from nemo_ext.trainer.status import TrainerStatus
from nemo_ext.trainer.trainer import Trainer

log = logging.getLogger(__name__)

SAVED_FILE_VARIABLE = "NEMO_EXT_SAVED_FILE"  # tells the Slurm script that a requeued job would get further
DATA_IDENTITY = "the dataset at data."
SOURCE_PART, _TRAINER_PART = "experience", "trainer"  # the keys of a checkpoint's `parts`
_BAD_ROW_FILE = "bad-row.json"  # in checkpoints/; it lets the data change before the run goes on


type SourceState = dict[str, Any]


def resumable_state(run: Path, identity: dict[str, Any], rows: int | None = None) -> tuple[Path, State] | None:
    """The newest checkpoint, unless it is visibly damaged or belongs to another model, dataset or algorithm."""
    if not (found := list_checkpoints(run)):
        return None
    state = whole_state(found[-1], hasher=None)
    changed = [key for key, value in state.identity.items() if identity.get(key) != value]
    marker = run / "checkpoints" / _BAD_ROW_FILE
    stop = first_json_line(marker) if marker.exists() else {}
    if len(changed) == 1 and changed[0].startswith(DATA_IDENTITY) and stop.get("step") == state.step:
        if rows == stop["rows"]:
            return found[-1], state
        raise UserError(
            f"{run} cannot resume, because its data had {stop['rows']} rows and now has {rows}, which changes their "
            "order. Mend the bad row where it is, or put it back and set data.on_bad_row=skip"
        )
    if changed:
        raise UserError(
            f"{run} cannot resume, because {' and '.join(changed)} changed since step {state.step}. "
            "Change it back, or choose another run.dir"
        )
    return found[-1], state


class CheckpointManager:
    """One run's checkpoints. `rows` is the size of its data, if it reads any.

    A save has two parts: `begin` takes the trainer's tensors, and `save` adds what is known only when the step is over.
    It is then written beside the next steps. Leaving the `with` block waits for that.
    """

    def __init__(
        self,
        run: Path,
        settings: Checkpoint,
        model: Model,
        identity: dict[str, Any],
        trainer: TrainerStatus,
        rows: int | None = None,
    ) -> None:
        self._run, self._settings, self._model, self._identity = run.absolute(), settings, model, identity
        self._divergence, self._rows = trainer.divergence, rows
        self.saved_step = 0
        self._has_unpruned = False
        self._writing: PendingCheckpoint | None = None
        self._begun_at = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, *_: object) -> None:
        if self._writing is None:
            return
        # After any other error the ranks may be stuck, and an interrupt is not kept waiting.
        can_finish = error is None or isinstance(error, UserError | Suspended)
        if self._writing.outcome and can_finish:
            self.wait()
        else:
            self._writing.discard()

    def resume(self, trainer: Trainer) -> tuple[int | None, SourceState | None]:
        """Loads the trainer. Returns the checkpoint's step and its source's state, or None for what there is not."""
        if not (found := resumable_state(self._run, self._identity, self._rows)):
            return None, None
        folder, state = found
        whole_state(folder, trainer.hash_files)
        log.info("Resuming from %s", folder)
        if any(self._identity.get(key) != value for key, value in state.identity.items()):
            log.warning("The data has changed since the run stopped at a bad row, and is taken to be mended")
        trainer.load(folder / TENSORS, state.step)
        self.saved_step, self._has_unpruned = state.step, True
        parts = {name: dict(values) for name, values in state.parts.items()}
        for key, array in load_file(folder / ARRAYS_FILE).items():
            part, _, name = key.partition("/")
            parts[part][name] = array
        self._divergence.load_state_dict(parts[_TRAINER_PART])
        return state.step, parts.get(SOURCE_PART)

    def review(self, step: int, is_last: bool = False) -> None:
        """After each step: raises if the run has diverged, and removes what a sound checkpoint has superseded."""
        if self._divergence.has_diverged(is_last):
            self.wait()
            sound = [path for path in list_checkpoints(self._run) if step_of(path) <= self._divergence.sound_step]
            way_on = "No checkpoint is from before that, so choose another run.dir"
            if sound:
                way_on = f"The last good checkpoint is {sound[-1]}; to go on from it, move any later one away"
            raise RunError(
                f"the run has diverged by step {step}: {self._divergence.in_a_row} updates in a row had a gradient "
                f"that is not finite (see faults.nonfinite_updates). A lower train.lr may help. {way_on}"
            )
        if self._writing and self._writing.outcome and self._writing.outcome.done():
            self.wait()
        self._prune_if_safe()

    def is_due(self, step: int, is_last: bool = False) -> bool:
        """Weights that give no finite gradient are not worth a regular save."""
        every = self._settings.every
        if stopping.is_requested():
            return True
        if not (step and every):
            return False
        return is_last or (step % every == 0 and not self._divergence.in_a_row)

    def has_begun(self, step: int) -> bool:
        """Whether this step's tensors have been taken."""
        return self._writing is not None and self._writing.step == step

    def begin(self, trainer: Trainer, step: int) -> None:
        """The trainer must have its GPUs. It first waits for an earlier save, if one is still being written."""
        if self.has_begun(step):
            return
        self.wait()
        self._prune_if_safe()
        self._begun_at = time.perf_counter()
        self._writing = PendingCheckpoint(self._run, step, trainer, self._settings.background)

    def wait(self) -> None:
        """Until a save that is being written is whole. Raises if it has failed."""
        if self._writing and self._writing.outcome:
            writing, outcome = self._writing, self._writing.outcome
            self._writing = None
            outcome.result()
            self.saved_step, self._has_unpruned = writing.step, True

    def complete(self, step: int, metrics: dict[str, float], source: SourceState | None, is_last: bool = False) -> None:
        """Begins it too, if need be. Raises Suspended, once it is whole, if the run was told to stop."""
        self._write(step, metrics, source)
        is_stopping = stopping.is_requested()
        if is_last or is_stopping or not self._settings.background:
            self.wait()
        if is_last:
            self.finish()
        elif is_stopping:
            raise Suspended(f"Stopped as asked, after saving step {step}. The same command continues the run.")

    def finish(self) -> None:
        """No later update will vouch for the newest checkpoint, so it is trusted unless the last one failed."""
        if not self._divergence.in_a_row:
            prune(self._run, self._settings)

    def save_before_failing(self, trainer: Trainer, step: int, source: SourceState | None, error: UserError) -> None:
        """Keeps the finished steps of a run that cannot go on until the user has mended something."""
        self.wait()
        if step > self.saved_step:
            self.begin(trainer, step)
            self._write(step, {}, source)
            self.wait()
        if isinstance(error, BadRow) and list_checkpoints(self._run):
            stop = {"format_version": 1, "step": self.saved_step, "rows": self._rows, "error": str(error)}
            write_atomically(self._run / "checkpoints" / _BAD_ROW_FILE, json.dumps(stop) + "\n")
            log.info("Once the row is mended, the same command goes on from step %d", self.saved_step)

    def _prune_if_safe(self) -> None:
        """Not while a checkpoint may appear at any moment, since it would stand in for one known to be sound."""
        is_completing = self._writing is not None and self._writing.outcome is not None
        if self._has_unpruned and self._divergence.sound_step >= self.saved_step and not is_completing:
            prune(self._run, self._settings)
            self._has_unpruned = False

    def _write(self, step: int, metrics: dict[str, float], source: SourceState | None) -> None:
        given = {_TRAINER_PART: self._divergence.state_dict()}
        if source is not None:
            given[SOURCE_PART] = source
        parts: dict[str, dict[str, Any]] = {name: {} for name in given}
        arrays = {}
        for name, values in given.items():
            for key, value in values.items():
                if isinstance(value, np.ndarray):
                    arrays[f"{name}/{key}"] = value
                else:
                    parts[name][key] = copy.deepcopy(value)  # the run goes on meanwhile
        state = State(
            step=step,
            score=_score(metrics),
            identity=self._identity,
            parts=parts,
            base=self._model.path,
            expert_layout=self._model.expert_layout,
        )
        assert self._writing
        self._writing.complete(state, save(arrays), partial(self._retire_exports, step), partial(self._announce, step))

    def _retire_exports(self, step: int) -> None:
        if finished_at(self._run) is not None:  # any other export there is a Learner's, made for its user
            retire_exports(self._run, step)

    def _announce(self, step: int) -> None:
        log.info("Saved step %d in %.1f s", step, time.perf_counter() - self._begun_at)
        if step > 0 and (marker := os.environ.get(SAVED_FILE_VARIABLE)):
            Path(marker).touch()


def _score(metrics: dict[str, float]) -> float | None:
    """How well a step validated; higher is better."""
    score = metrics.get(
        "validation/accuracy", metrics.get("validation/score", -metrics.get("validation/loss", math.nan))
    )
    return score if math.isfinite(score) else None
