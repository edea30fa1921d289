"""Which checkpoints a run folder keeps, their format version, and the folder's lock."""

import pytest

from nemo_ext.config.run import Checkpoint
from nemo_ext.core.errors import UserError
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.checkpoints.lock import locked
from nemo_ext.run.checkpoints.store import (
    STATE_FILE,
    State,
    list_checkpoints,
    new_checkpoint,
    prune,
    write_state_and_checksums,
)
from tests.support.resuming import state


def test_the_last_and_the_best_are_kept_and_partial_folders_ignored(tmp_path):
    for step, score in enumerate([0.2, 0.9, None, 0.5, 0.1], start=1):
        with new_checkpoint(tmp_path, step) as folder:
            write_state_and_checksums(folder, state(step, score), {})
        prune(tmp_path, Checkpoint(keep_last=2))
    (tmp_path / "checkpoints" / "step-000006.partial").mkdir()
    assert [State.read(path).step for path in list_checkpoints(tmp_path)] == [2, 4, 5]


def test_an_unknown_format_version_is_refused(tmp_path):
    (tmp_path / STATE_FILE).write_text('{"format_version": 99}')
    with pytest.raises(UserError, match="format version 99"):
        export_checkpoint(tmp_path, tmp_path / "out")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with locked(tmp_path), pytest.raises(UserError, match=r"another run \(process \d+"), locked(tmp_path):
        pass
    with locked(tmp_path):
        assert "process" in (tmp_path / ".lock").read_text()
