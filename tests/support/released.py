"""The files that the released commit wrote."""

import tarfile
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "released"


def unpack_released_files(folder):
    """A model, its data, and a run folder for each of `tests.released.runs.RUNS`."""
    with tarfile.open(RELEASED / "files.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder
