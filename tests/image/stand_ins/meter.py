"""Counts the memory that fake tensors would take, on the GPU and on the host."""

import math
import re
import weakref
from collections import Counter

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Meter(TorchDispatchMode):
    """It also fails an operation that would fail on a GPU for a reason that fake tensors let pass."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = Counter(), Counter()  # bytes by "cuda" and "cpu"
        self._counted = {}  # device and size, by storage
        self._spare_pinned = Counter()  # blocks by size, which the pinned allocator keeps for later

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is torch.ops.prim.device.default:
            return result
        if operation.namespace == "c10d":
            assert all(each.is_cuda for each in tree_leaves(args) if torch.is_tensor(each)), f"NCCL's {operation}"
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type != "meta":
                self._track(tensor.untyped_storage(), tensor.fake_device.type)
        return result

    def take_peaks(self):
        peaks, self.peak = dict(self.peak), self.live.copy()
        return peaks

    def resized(self, storage):
        if id(storage) not in self._counted:
            return
        device, before = self._counted[id(storage)]
        self._counted[id(storage)] = device, storage.nbytes()
        self._add(device, storage.nbytes() - before)

    def pinned(self, tensor):
        """Counts a new host tensor as torch's pinned allocator would hold it, under the options in force."""
        storage, options = tensor.untyped_storage(), torch._C._accelerator_getAllocatorSettings()
        limits = {name: int(mib) * 2**20 for name, mib in re.findall(r"pinned_max_(\w+)_mb:(\d+)", options)}
        size = storage.nbytes()
        if size <= min(limits.values(), default=math.inf):
            size = 1 << (size - 1).bit_length()
        self._release(id(storage))
        self._counted[id(storage)] = "cpu", 0
        if self._spare_pinned[size]:
            self._spare_pinned[size] -= 1
        else:
            self._add("cpu", size)
        if size <= limits.get("cached_size", math.inf):
            weakref.finalize(storage, self._spare_pinned.update, [size])
        else:
            weakref.finalize(storage, self._add, "cpu", -size)
        return tensor

    def _track(self, storage, device):
        if id(storage) not in self._counted:
            self._counted[id(storage)] = device, storage.nbytes()
            self._add(device, storage.nbytes())
            weakref.finalize(storage, self._release, id(storage))

    def _release(self, key):
        device, size = self._counted.pop(key)
        self._add(device, -size)

    def _add(self, device, size):
        self.live[device] += size
        self.peak[device] = max(self.peak[device], self.live[device])
