"""Writes that meet a full disk or are cut short name the cause, and leave what was there before."""

import errno
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch

from nemo_ext.core.errors import DiskFull
from nemo_ext.run.checkpoints.lock import locked
from nemo_ext.system.atomic import append_whole, atomic_file, atomic_folder, remove_leftovers, write_atomically
from nemo_ext.system.disk import writing_to
from tests.support.disks import fill, on_a_small_disk

DISK, TOO_MUCH = 2**20, "x" * 3_000_000


def in_a_stream(path):
    with atomic_file(path) as file:
        file.write(TOO_MUCH)


@pytest.mark.parametrize(
    ("write", "needs"),
    [
        (lambda path: write_atomically(path, TOO_MUCH), "about 3.0 MB"),
        (lambda path: append_whole(path, TOO_MUCH), "about 3.0 MB"),
        (in_a_stream, "more than 1.0 MB"),
    ],
)
def test_a_file_that_does_not_fit_names_the_disk_and_the_space_and_changes_nothing(write, needs, tmp_path):
    def check():
        (path := tmp_path / "file").write_text("kept\n")
        with pytest.raises(DiskFull) as failure:
            write(path)
        assert str(failure.value).startswith(
            f"cannot write {path}: No space left on device. It needs {needs}. "
            f"The disk at {tmp_path} has 1.0 MB free, of 1.0 MB."
        )
        assert list(tmp_path.iterdir()) == [path] and path.read_text() == "kept\n"

    on_a_small_disk(tmp_path, DISK, check)


@pytest.mark.parametrize(("expected", "needs"), [(4_000_000, "about 4.0 MB"), (10, "more than 1.0 MB")])
def test_torchs_own_error_for_a_full_disk_is_explained_and_the_old_folder_stays(expected, needs, tmp_path):
    def check():
        (old := tmp_path / "model").mkdir()
        (old / "weights").write_text("kept")
        free = shutil.disk_usage(tmp_path).free
        with (
            pytest.raises(DiskFull, match=f"cannot write {old}: No space left on device. It needs {needs}"),
            atomic_folder(old, expected) as partial,
            (partial / "weights").open("wb", buffering=0) as file,
        ):
            torch.save(torch.zeros(10**6), file)
        assert (old / "weights").read_text() == "kept" and shutil.disk_usage(tmp_path).free == free

    on_a_small_disk(tmp_path, DISK, check)


def test_a_run_that_starts_on_a_full_disk_names_it(tmp_path):
    def check():
        fill(tmp_path)
        with pytest.raises(DiskFull, match=f"The disk at {tmp_path} has 0 bytes free"), locked(tmp_path / "run"):
            pass

    on_a_small_disk(tmp_path, DISK, check)


def test_a_workers_error_is_completed_by_its_caller_and_another_disks_is_left_alone(tmp_path):
    from_a_worker = pickle.loads(pickle.dumps(DiskFull("a worker cannot export", errno.EDQUOT)))
    message = re.escape(f"cannot write {tmp_path}/hf: Disk quota exceeded. It needs about 61.0 GB.") + ".*Your quota"
    with (
        pytest.raises(DiskFull, match=message),
        writing_to(Path("/another/disk")),
        atomic_folder(tmp_path / "hf", 61 * 10**9),
    ):
        raise from_a_worker


def replace_folder(folder, content):
    with atomic_folder(folder) as partial:
        (partial / "content").write_text(content)


def test_a_folder_is_not_deleted_before_its_replacement_has_its_place(tmp_path, monkeypatch):
    replace_folder(folder := tmp_path / "step-1", "old")
    rename, killed = Path.rename, tmp_path / "killed"

    def fail_to_rename_the_new_one(path, target):
        if path.suffix == ".partial":
            shutil.copytree(tmp_path, killed, ignore=lambda *_: ["killed"])  # what a kill at this moment would leave
            raise OSError(errno.EIO, "the rename failed")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="the rename failed"):
        patch.setattr(Path, "rename", fail_to_rename_the_new_one)
        replace_folder(folder, "new")
    remove_leftovers(killed)
    assert [path.name for path in killed.iterdir()] == ["step-1"]
    assert (folder / "content").read_text() == (killed / "step-1" / "content").read_text() == "old"

    replace_folder(folder, "new")
    assert (folder / "content").read_text() == "new" and set(tmp_path.iterdir()) == {folder, killed}
