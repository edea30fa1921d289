"""Frees the trainer's GPU memory while an engine uses it.

Storages are shrunk and regrown in place, so every view that Megatron holds into its buffers stays valid.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage


class Parking:
    """Empties tensors' storage in place, so that every view of it is valid again once it is restored."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parked: list[tuple[UntypedStorage, int, Tensor | None]] = []

    def store(self, tensors: Sequence[Tensor], but_not: Sequence[Tensor] = ()) -> None:
        """Move to the host. Memory shared with any of `but_not` stays."""
        staying = self._storages(but_not)
        for key, storage in self._storages(tensors).items():
            if key not in staying:
                # Not pinned: that allocator rounds sizes up to a power of two and never gives memory back.
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8)
                copy.untyped_storage().copy_(storage)
                self._free(storage, copy)
        self._release()

    def drop(self, tensors: Sequence[Tensor]) -> None:
        """Free without a copy. They come back as zeros."""
        for storage in self._storages(tensors).values():
            self._free(storage, None)
        self._release()

    def restore(self) -> None:
        """Brings all the memory back: as it was if it was stored, and otherwise as zeros."""
        while self._parked:
            storage, size, copy = self._parked.pop()
            storage.resize_(size)
            if copy is None:
                torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage).zero_()
            else:
                storage.copy_(copy.untyped_storage())

    def _storages(self, tensors: Sequence[Tensor]) -> dict[int, UntypedStorage]:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device.type)
        return {id(storage): storage for storage in storages if storage.nbytes()}

    def _free(self, storage: UntypedStorage, copy: Tensor | None) -> None:
        self._parked.append((storage, storage.nbytes(), copy))
        storage.resize_(0)

    def _release(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
