"""Decides when a run saves, and puts it back where it was."""

import logging
import math
import os
import signal
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from safetensors.numpy import load_file, save

from nemo_ext.checkpoints.store import ARRAYS_FILE, MODEL_FOLDER, TENSORS, State, list_checkpoints, new_checkpoint
from nemo_ext.config.schema import Recipe
from nemo_ext.errors import Suspended, UserError
from nemo_ext.policy.trainer import Trainer

log = logging.getLogger(__name__)

STOP_FILE_VARIABLE = "NEMO_EXT_STOP_FILE"
SAVED_FILE_VARIABLE = "NEMO_EXT_SAVED_FILE"  # tells the Slurm script that a requeued job would get further
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


def resumable_state(run: Path, identity: dict[str, Any]) -> tuple[Path, State] | None:
    """The newest checkpoint, unless it belongs to another model, dataset or algorithm."""
    if not (found := list_checkpoints(run)):
        return None
    state = State.read(found[-1])
    if changed := [key for key, value in state.identity.items() if identity.get(key) != value]:
        raise UserError(
            f"{run} cannot resume, because {' and '.join(changed)} changed since step {state.step}. "
            "Change it back, or choose another run.dir"
        )
    return found[-1], state


class Keeper:
    def __init__(
        self, run: Path, recipe: Recipe, identity: dict[str, Any], trainer: Trainer, parts: dict[str, Stateful]
    ) -> None:
        self._run, self._recipe, self._identity, self._trainer = run.absolute(), recipe, identity, trainer
        self._parts = parts | {"trainer": trainer}
        self._is_stopping = False

    @contextmanager
    def stopping_on_signals(self) -> Iterator[None]:
        """Within this, SIGTERM and SIGUSR1 make the run save at the end of its step, and stop."""
        with ExitStack() as handlers:
            for number in _STOP_SIGNALS:
                previous = signal.signal(number, lambda *_: setattr(self, "_is_stopping", True))
                handlers.callback(signal.signal, number, previous)
            yield

    def resume(self) -> int | None:
        """Returns the step that the run is now at, or None if it starts afresh."""
        if not (found := resumable_state(self._run, self._identity)):
            return None
        folder, state = found
        log.info("Resuming from %s", folder)
        self._trainer.ranks.call("load", folder / TENSORS)
        arrays = load_file(folder / ARRAYS_FILE)
        for name, part in self._parts.items():
            own = {key.partition("/")[2]: array for key, array in arrays.items() if key.startswith(f"{name}/")}
            part.load_state_dict(state.parts[name] | own)
        return state.step

    def is_due(self, step: int) -> bool:
        self._is_stopping |= os.path.exists(os.environ.get(STOP_FILE_VARIABLE, ""))
        every = self._recipe.checkpoint.every
        return self._is_stopping or (step > 0 and every > 0 and (step % every == 0 or step == self._recipe.run.steps))

    def save(self, step: int, metrics: dict[str, float]) -> None:
        """Raises Suspended afterwards if the run was told to stop."""
        start = time.perf_counter()
        score = metrics.get("validation/accuracy", -metrics.get("validation/loss", math.nan))
        parts: dict[str, dict[str, Any]] = {name: {} for name in self._parts}
        arrays = {}
        for name, part in self._parts.items():
            for key, value in part.state_dict().items():
                if isinstance(value, np.ndarray):
                    arrays[f"{name}/{key}"] = value
                else:
                    parts[name][key] = value
        state = State(
            step=step,
            score=score if math.isfinite(score) else None,
            identity=self._identity,
            parts=parts,
            base=self._recipe.model.path,
            expert_layout=self._recipe.model.expert_layout,
        )
        with new_checkpoint(self._run, state, self._recipe.checkpoint) as folder:
            for name in (MODEL_FOLDER, TENSORS):
                (folder / name).mkdir()
            (folder / ARRAYS_FILE).write_bytes(save(arrays))
            self._trainer.write_side_files(folder / MODEL_FOLDER)
            self._trainer.ranks.call("save", folder / TENSORS)
        log.info("Saved step %d in %.1f s", step, time.perf_counter() - start)
        if step > 0 and (marker := os.environ.get(SAVED_FILE_VARIABLE)):
            Path(marker).touch()
        if self._is_stopping and step < self._recipe.run.steps:
            raise Suspended(f"Stopped as asked, after saving step {step}. The same command continues the run.")
