"""Decides whether a checkpoint may be loaded, and points to the last one that may."""

from contextlib import suppress
from pathlib import Path

from nemo_ext.core.errors import UserError
from nemo_ext.run.checkpoints.checksums import Damaged, Hasher, verify_checksums
from nemo_ext.run.checkpoints.pickles import require_plain_data
from nemo_ext.run.checkpoints.store import TENSORS, State, list_checkpoints
from nemo_ext.system.hashing import hash_files


def whole_state(checkpoint: Path, hasher: Hasher | None = hash_files) -> State:
    """Its state, once all of it is known to be sound. Without a hasher, the tensors' contents are left for later."""
    try:
        return _verified(checkpoint, hasher)
    except Damaged as damage:
        raise Damaged(f"{damage}. {_way_on(checkpoint, hasher or hash_files)}") from None


def _verified(checkpoint: Path, hasher: Hasher | None) -> State:
    if hasher is None:
        verify_checksums(checkpoint, only=lambda name: not name.endswith(".distcp"))
        return State.read(checkpoint)
    verify_checksums(checkpoint, hasher)
    state = State.read(checkpoint)
    require_plain_data(checkpoint / TENSORS)
    return state


def _way_on(damaged: Path, hasher: Hasher) -> str:
    for other in reversed(list_checkpoints(damaged.parent.parent)):
        if other.name != damaged.name:
            with suppress(UserError):
                _verified(other, hasher)
                return f"The last whole checkpoint is {other}; to go on from it, move every later one elsewhere"
    return "There is no whole checkpoint beside it"
