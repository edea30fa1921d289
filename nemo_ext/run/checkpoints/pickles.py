"""Makes sure that loading a checkpoint's tensors cannot run code from the checkpoint.

torch unpickles the folder's `.metadata`, and every entry that is not a tensor, without restriction. So each is first
read here, by an unpickler that allows only plain data.
"""

import dataclasses
import enum
import importlib
import io
import pickle
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from nemo_ext.run.checkpoints.checksums import DamagedCheckpoint

_RECORD_MODULES = tuple(f"torch.distributed.checkpoint.{name}" for name in ("metadata", "planner"))
_ALSO_ALLOWED = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
    ("pathlib", "PosixPath"),
    ("pathlib._local", "PosixPath"),
}


class _PlainUnpickler(pickle.Unpickler):
    """An unpickler that allows only dtypes and the few classes that a torch checkpoint's metadata is made of."""

    def find_class(self, module: str, name: str) -> Any:
        if module in ("torch", *_RECORD_MODULES):
            found = vars(importlib.import_module(module)).get(name)
            is_a_record = isinstance(found, type) and (dataclasses.is_dataclass(found) or issubclass(found, enum.Enum))
            if isinstance(found, torch.dtype) or (is_a_record and found.__module__ in _RECORD_MODULES):
                return found
        if (module, name) in _ALSO_ALLOWED:
            return super().find_class(module, name)
        raise pickle.UnpicklingError(f"it names {module:.60}.{name:.60}, which loading would run")


def require_plain_data(tensors: Path) -> None:
    """Raises DamagedCheckpoint, naming the file, unless a checkpoint's folder of tensors is safe for torch to load.

    Its pickles may hold only plain data, its metadata may refer only to files in the folder, and no file may be cut
    short.
    """
    if (legacy := tensors / "common.pt").exists():
        raise DamagedCheckpoint(f"{legacy} is refused: no checkpoint of ours has such a pickle")
    file = tensors / ".metadata"
    try:
        with file.open("rb") as stream:
            metadata = _PlainUnpickler(stream).load()
        if not isinstance(metadata, Metadata):
            raise ValueError("it does not describe a checkpoint")
        for place in metadata.storage_data.values():
            if Path(place.relative_path).name != place.relative_path or place.transform_descriptors:
                raise ValueError("it refers to something outside its folder")
        ends: dict[str, int] = {}
        for index, place in metadata.storage_data.items():
            file = tensors / place.relative_path
            ends[place.relative_path] = max(ends.get(place.relative_path, 0), place.offset + place.length)
            if not isinstance(metadata.state_dict_metadata[index.fqn], TensorStorageMetadata):
                _require_plain_entry(file, place.offset, place.length)
        for name, end in ends.items():
            if (file := tensors / name).stat().st_size < end:
                raise ValueError("it is cut short")
    except Exception as error:  # a damaged pickle can raise anything
        raise DamagedCheckpoint(f"{file} is refused: {error!s:.200}") from None


def _require_plain_entry(file: Path, offset: int, length: int) -> None:
    """Raises ValueError unless the pickled entry at this place in a file loads with torch's `weights_only`."""
    with file.open("rb") as stream:
        stream.seek(offset)
        entry = io.BytesIO(stream.read(length))
    try:
        torch.load(entry, weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError("it holds an entry that is not plain data, which loading would run") from None
