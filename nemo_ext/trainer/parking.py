"""Frees the trainer's GPU memory while an engine uses it.

Storages are shrunk and regrown in place, so every view that Megatron holds into its buffers stays valid.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

from nemo_ext.trainer.host_memory import finish_copies, host_bytes


class Parking:
    """Each storage has one place on the host, which is made the first time that it is parked."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._places: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._parked: list[tuple[UntypedStorage, int, Tensor | None]] = []

    def store(self, tensors: Sequence[Tensor], but_not: Sequence[Tensor] = ()) -> None:
        """Move to the host. Memory shared with any of `but_not` stays."""
        staying = set(self._storages(but_not))
        leaving = [storage for storage in self._storages(tensors) if storage not in staying]
        for storage in leaving:
            if storage not in self._places:
                self._places[storage] = host_bytes(storage.nbytes(), self._device)
            self._places[storage].copy_(self._bytes(storage), non_blocking=True)
        finish_copies(self._device)
        for storage in leaving:
            self._free(storage, self._places[storage])
        self._release()

    def drop(self, tensors: Sequence[Tensor]) -> None:
        """Free without a copy. They come back as zeros."""
        for storage in self._storages(tensors):
            self._free(storage, None)
        self._release()

    def restore(self) -> None:
        """Brings all the memory back: as it was if it was stored, and otherwise as zeros."""
        while self._parked:
            storage, size, copy = self._parked.pop()
            storage.resize_(size)
            if copy is None:
                self._bytes(storage).zero_()
            else:
                self._bytes(storage).copy_(copy, non_blocking=True)
        finish_copies(self._device)

    def _bytes(self, storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=self._device).set_(storage)

    def _storages(self, tensors: Sequence[Tensor]) -> list[UntypedStorage]:
        storages = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device.type)
        return [storage for storage in dict.fromkeys(storages) if storage.nbytes()]

    def _free(self, storage: UntypedStorage, copy: Tensor | None) -> None:
        self._parked.append((storage, storage.nbytes(), copy))
        storage.resize_(0)

    def _release(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize()
            torch.cuda.ipc_collect()  # a refit's buffers, which the engine has let go of by now
            torch.cuda.empty_cache()
