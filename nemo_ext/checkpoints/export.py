"""Turns a checkpoint into a Hugging Face folder, in one process and a bucket at a time."""

from collections.abc import Iterator
from pathlib import Path
from typing import cast

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata
from torch.distributed.checkpoint.planner import LoadPlan
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from nemo_ext.atomic import committed
from nemo_ext.checkpoints.matrices import matrix_shape
from nemo_ext.checkpoints.store import SIDE_FILES, TENSORS, State, find_checkpoint
from nemo_ext.errors import UserError
from nemo_ext.models.buckets import Bucket, Chunk, plan_buckets
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.writing import copy_side_files, write_weights


def export_checkpoint(path: Path, folder: Path, bucket_bytes: int = 2**29) -> int:
    """Returns the step that was exported."""
    checkpoint = find_checkpoint(path)
    state = State.read(checkpoint)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} is not an empty folder; choose another for the export")
    model = Pretrained(checkpoint / SIDE_FILES)
    rows = _RowReader(checkpoint / TENSORS, model)

    def buckets() -> Iterator[tuple[Bucket, Tensor]]:
        for bucket in plan_buckets(model.tensor_shapes, rows.dtype, bucket_bytes):
            data = torch.empty(bucket.size, dtype=torch.uint8)
            for chunk, view in bucket.views(data):
                view.copy_(rows.read(chunk))
            yield bucket, data

    with committed(folder) as partial:
        copy_side_files(model.folder, partial, str(rows.dtype).removeprefix("torch."))
        write_weights(partial, model.tensor_shapes, rows.dtype, buckets())
    return state.step


class _RowReader(DefaultLoadPlanner):
    """Reads only the stored rectangles that overlap a chunk."""

    def __init__(self, folder: Path, model: Pretrained) -> None:
        super().__init__()
        self._model, self._reader = model, FileSystemReader(folder)
        metadata = self._reader.read_metadata()
        self._reader.set_up_storage_reader(metadata, is_coordinator=True)
        self._stored = cast(dict, metadata.state_dict_metadata)
        self.dtype = self._stored[f"weights/{next(iter(model.tensor_shapes))}"].properties.dtype

    def read(self, chunk: Chunk) -> Tensor:
        key, is_expert = f"weights/{chunk.name}", chunk.name in self._model.expert_tensors
        height, width = matrix_shape(chunk.shape, is_expert)
        scale = height // chunk.shape[0]
        self._rows = torch.empty((chunk.stop - chunk.start) * scale, width, dtype=self.dtype)
        wanted = ChunkStorageMetadata(torch.Size([chunk.start * scale, 0]), self._rows.size())
        self._reader.read_data(
            LoadPlan(create_read_items_for_chunk_list(key, self._stored[key], [wanted])), self
        ).wait()
        return self._rows.view(-1, scale, width).mT if is_expert else self._rows.view(-1, *chunk.shape[1:])

    def lookup_tensor(self, index: object) -> Tensor:
        return self._rows
