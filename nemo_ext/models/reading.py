"""Reads slices of a folder's safetensors, in either expert layout."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from nemo_ext.errors import UserError
from nemo_ext.files import read_json
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.table import HEAD_TENSOR, Piece, Shape

INDEX_FILE = "model.safetensors.index.json"
LAYOUT_KEY = "expert_layout"  # in the metadata of the files that we write


class WeightFiles:
    """Opening checks every tensor's name and shape, from the headers alone."""

    def __init__(self, model: Pretrained, expert_layout: str | None = None) -> None:
        self._shapes = model.tensor_shapes
        self._files: dict[str, Path] = {}
        found: dict[str, Shape] = {}
        for path in _shards(model.folder):
            try:
                with safe_open(path, "pt") as file:
                    expert_layout = expert_layout or (file.metadata() or {}).get(LAYOUT_KEY)
                    for name in file.keys():  # noqa: SIM118 - not a dict
                        self._files[name], found[name] = path, tuple(file.get_slice(name).get_shape())
            except (OSError, SafetensorError) as error:
                raise UserError(f"the weight file {path} is missing or damaged: {error}") from None
        stray_head = self._files.get(HEAD_TENSOR) if model.shape.is_tied else None
        # Some writers keep the names that transformers uses in memory.
        self._stored = {name: name if name in found else model.family.name_in_memory(name) for name in self._shapes}
        found = {name: found[stored] for name, stored in self._stored.items() if stored in found}
        self._files = {name: self._files[self._stored[name]] for name in found}
        if missing := [name for name in model.tensor_shapes if name not in found]:
            raise UserError(f"{model.folder} lacks {len(missing)} tensors, such as {missing[0]}")

        experts = model.expert_tensors
        if expert_layout is None and any(found[name][1] == found[name][2] for name in experts):
            raise UserError(
                f"{model.folder} has square expert matrices, so their shape cannot show their layout. Set "
                "model.expert_layout=released for Qwen's files, or transformers for those of save_pretrained"
            )
        if expert_layout is None and experts and all(found[name] != model.tensor_shapes[name] for name in experts):
            expert_layout = "transformers"
        self._transposed = experts if expert_layout == "transformers" else frozenset()
        for name, shape in model.tensor_shapes.items():
            expected = (shape[0], shape[2], shape[1]) if name in self._transposed else shape
            if found[name] != expected:
                raise UserError(f"{self._files[name]}: {name} is {list(found[name])}, but should be {list(expected)}")
        if stray_head:
            self._files[HEAD_TENSOR], self._stored[HEAD_TENSOR] = stray_head, HEAD_TENSOR
            head, embedding = (
                self.read(name, (slice(0, 256),))
                for name in (HEAD_TENSOR, f"{model.family.decoder_prefix}embed_tokens.weight")
            )
            if not torch.equal(head.float(), embedding.float()):
                raise UserError(
                    f"{model.folder} has a head of its own; set tie_word_embeddings to false in config.json"
                )

    def fingerprint(self) -> str:
        """A hash of a sample of the weights: quick for any size, and the same however the files are sharded."""
        digest = hashlib.sha256(repr(self._shapes).encode())
        names = list(self._shapes)
        for name in names[:: max(1, len(names) // 200)]:
            corner = tuple(slice(0, min(size, 64)) for size in self._shapes[name])
            digest.update(self.read(name, corner).float().contiguous().numpy().data)
        return digest.hexdigest()

    @torch.no_grad()
    def load(self, pieces: Iterable[Piece], bucket_bytes: int) -> None:
        for whole in pieces:
            step = max(1, bucket_bytes // whole.view[0].nbytes)
            for start in range(whole.region[0].start, whole.region[0].stop, step):
                piece = whole.rows(start, start + step)
                assert piece is not None
                piece.view.copy_(self.read(piece.name, piece.region))

    def read(self, name: str, region: tuple[slice, ...]) -> torch.Tensor:
        # Opened for each slice, since an open file keeps every page that was touched mapped.
        with safe_open(self._files[name], "pt") as file:
            if name in self._transposed:
                return file.get_slice(self._stored[name])[region[0], region[2], region[1]].transpose(1, 2)
            return file.get_slice(self._stored[name])[region]


def _shards(folder: Path) -> list[Path]:
    if (folder / INDEX_FILE).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))]
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    raise UserError(
        f"{folder} has no weights: neither model.safetensors nor {INDEX_FILE}. "
        "`nemo-ext tiny-model DIR --like FOLDER` makes a small random model from such a folder"
    )
