"""Unpacks run folders that a released version of nemo-ext wrote, for tests of backward compatibility."""

import tarfile
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released"


def unpack_released_files(folder):
    """Unpacks the files that a released version of nemo-ext wrote into `folder`, and returns `folder`.

    They are a model, its data, and a run folder for each of `tests.released.runs.RUNS`.
    """
    with tarfile.open(RELEASED / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
