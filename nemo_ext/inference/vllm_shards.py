"""Which blocks of the model's tensors a vLLM rank holds, and where, learnt by watching its own loaders once."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from nemo_ext.compat import vllm_patches
from nemo_ext.core.errors import RunError
from nemo_ext.models.table import Shape, per_expert_tensors
from nemo_ext.transfer.blocks import Block, NeededBlock

_ATEN = torch.ops.aten


@dataclass(frozen=True)
class _Placement:
    """A block, as a strided view of a parameter in its checkpoint format."""

    block: Block
    module: str
    parameter: str
    offset: int
    strides: tuple[int, ...]


class VllmShard:
    """A `WeightDestination`. Raises RunError if loading the model's tensors would leave any element of a parameter
    unset.
    """

    def __init__(self, model: Any, shapes: dict[str, Shape], experts: frozenset[str], dtype: torch.dtype) -> None:
        self._model = model
        self._modules = {name: module for name, module in model.named_modules() if module._parameters}
        in_use = {name for name, _ in model.named_parameters()}  # a tied head is not among them
        tensors = {}
        for name, shape in shapes.items():
            tensors[name] = torch.empty(
                (shape[0], shape[2], shape[1]) if name in experts else shape, dtype=dtype, device="meta"
            )
        with vllm_patches.as_empty_checkpoint(self._modules.values()):
            parameters = {
                (module_name, name): parameter
                for module_name, module in self._modules.items()
                for name, parameter in module.named_parameters(recurse=False)
            }
            with _Watcher(tensors, parameters) as watcher:
                model.load_weights(_by_expert(tensors, experts))

        self._padded: dict[str, list[str]] = defaultdict(list)
        for (module, name), parameter in parameters.items():
            copied, zeroed = watcher.copied[module, name], watcher.zeroed[module, name]
            if f"{module}.{name}" in in_use and copied + zeroed < vllm_patches.loadable_elements(parameter):
                raise RunError(
                    f"a refit would set only {copied} of the {parameter.numel()} elements of {module}.{name}"
                )
            if 0 < copied < parameter.numel():
                self._padded[module].append(name)
        self._placements = _with_experts_joined(watcher.placements)
        self.needed_blocks = [NeededBlock(placement.block, placement.module) for placement in self._placements]
        self._open: set[str] = set()

    def place(self, needed_index: int) -> Tensor:
        """The first call for a module gives it fresh parameters in the checkpoint's format."""
        placement = self._placements[needed_index]
        module = self._modules[placement.module]
        if placement.module not in self._open:
            self._open.add(placement.module)
            vllm_patches.begin_reload(module)
            for name in self._padded[placement.module]:
                getattr(module, name).data.zero_()
        parameter = getattr(module, placement.parameter).data
        return parameter.as_strided(placement.block.shape, placement.strides, placement.offset)

    def finish(self, module: str) -> None:
        """vLLM then quantises or repacks them, into the storage that its kernels and graphs use."""
        self._open.remove(module)
        vllm_patches.finish_reload(self._modules[module], self._model)


def _by_expert(tensors: dict[str, Tensor], experts: frozenset[str]) -> Iterator[tuple[str, Tensor]]:
    """A single expert's layout is never in doubt, as that of square ones side by side is."""
    for name, tensor in tensors.items():
        if name not in experts:
            yield name, tensor
            continue
        for matrix, parts in zip(tensor, per_expert_tensors(name, tuple(tensor.mT.shape)), strict=True):
            yield from zip(parts, matrix.chunk(len(parts)), strict=True)


class _Watcher(TorchDispatchMode):
    """Notes every write to a parameter, in place of making it."""

    def __init__(self, tensors: dict[str, Tensor], parameters: dict[tuple[str, str], nn.Parameter]) -> None:
        super().__init__()
        self._tensors = {tensor.untyped_storage(): (name, tensor) for name, tensor in tensors.items()}
        self._parameters = {parameter.untyped_storage(): key for key, parameter in parameters.items()}
        self.placements: list[_Placement] = []
        self.copied: Counter[tuple[str, str]] = Counter()
        self.zeroed: Counter[tuple[str, str]] = Counter()

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not function._schema.is_mutable:
            return function(*args, **(kwargs or {}))
        target = args[0]
        key = self._parameters.get(target.untyped_storage())
        if key and (function is _ATEN.zero_.default or (function is _ATEN.fill_.Scalar and args[1] == 0)):
            self.zeroed[key] += target.numel()
        elif key and function is _ATEN.copy_.default and args[1].untyped_storage() in self._tensors:
            if target.numel():
                self.copied[key] += target.numel()
                self.placements.append(_placement(*self._tensors[args[1].untyped_storage()], args[1], *key, target))
        else:
            raise RunError(f"vLLM computes {'.'.join(key or ['a tensor'])} as it loads it, which a refit cannot repeat")
        return target


def _placement(name: str, whole: Tensor, source: Tensor, module: str, parameter: str, target: Tensor) -> _Placement:
    offset = int(target.storage_offset())
    if source.numel() == whole.numel() and source.is_contiguous() and target.is_contiguous():
        return _Placement(Block.whole(name, whole.shape), module, parameter, offset, whole.stride())
    axes = {whole.stride(axis): axis for axis in range(whole.ndim) if whole.shape[axis] > 1}
    shape, strides = [1] * whole.ndim, [0] * whole.ndim
    for size, stride, target_stride in zip(source.shape, source.stride(), target.stride(), strict=True):
        if size > 1 and stride in axes:
            shape[axes[stride]], strides[axes[stride]] = size, target_stride
    starts = np.unravel_index(int(source.storage_offset()), whole.shape)
    block = Block(name, tuple(map(int, starts)), tuple(shape))
    if block.elements != target.numel() or block.overlap(Block.whole(name, whole.shape)) != block:
        raise RunError(f"vLLM rearranges {name} as it loads it, which a refit cannot repeat")
    return _Placement(block, module, parameter, offset, tuple(strides))


def _with_experts_joined(placements: Sequence[_Placement]) -> list[_Placement]:
    """Consecutive experts that lie at even steps in one parameter become a single block."""
    joined: list[_Placement] = []
    latest: dict[tuple[Any, ...], int] = {}  # of each kind, its place among those
    for new in placements:
        block = new.block
        kind = (block.tensor, block.starts[1:], block.shape[1:], new.module, new.parameter, new.strides[1:])
        if kind in latest and block.shape[0] == 1:
            run = joined[latest[kind]]
            count = run.block.shape[0]
            step = run.strides[0] if count > 1 else new.offset - run.offset
            if block.starts[0] == run.block.starts[0] + count and step > 0 and new.offset == run.offset + count * step:
                longer = replace(run.block, shape=(count + 1, *block.shape[1:]))
                joined[latest[kind]] = replace(run, block=longer, strides=(step, *new.strides[1:]))
                continue
        latest[kind] = len(joined)
        joined.append(new)
    return joined
