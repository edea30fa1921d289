"""Unpacks run folders that a released version of nemo-ext wrote, for tests of backward compatibility."""

import tarfile
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released"
RELEASES = ("92c99d8", "c6a73b4")  # each commit has a folder there


def unpack_released_files(folder, release):
    """Unpacks the files that a released version of nemo-ext wrote into `folder`, and returns `folder`.

    They are a model, its data, and a run folder for each of `tests.released.runs.RUNS`.
    """
    with tarfile.open(RELEASED / release / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
