"""The engine's end of vLLM's weight transfer: its own NCCL and CUDA IPC engines, and a host-memory one for the CPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.distributed.weight_transfer import base
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.ipc_engine import IPCWeightTransferEngine
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine
from vllm.model_executor.model_loader.reload import finalize_layerwise_reload, initialize_layerwise_reload

from nemo_ext.compat import vllm_patches
from nemo_ext.errors import RunError
from nemo_ext.inference.receipt import Receipt
from nemo_ext.models.buckets import Bucket, Chunk


class _Loader:
    """Stands in for the model while weights arrive, and hands it what each bucket holds under the names it knows."""

    def __init__(self, model: Any, buckets: Sequence[Bucket], expert_tensors: frozenset[str]) -> None:
        self.receipt = Receipt(buckets)
        self._model, self._expert_tensors = model, expert_tensors
        self._unfinished = torch.empty(0)

    def load_weights(self, buckets: Iterable[tuple[str, Tensor]]) -> None:
        for name, data in buckets:
            tensors = [pair for chunk, rows in self.receipt.unpack(name, data) for pair in self._tensors(chunk, rows)]
            self.receipt.loaded |= self._model.load_weights(tensors)

    def _tensors(self, chunk: Chunk, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        if chunk.name in self._expert_tensors:
            # Singly, since a fused tensor can be gigabytes. A single expert's layout is also never in doubt.
            prefix, _, kind = chunk.name.rpartition(".")
            names = ("gate_proj", "up_proj") if kind == "gate_up_proj" else (kind,)
            for expert, matrix in enumerate(rows, start=chunk.start):
                for name, part in zip(names, matrix.T.chunk(len(names)), strict=True):
                    yield f"{prefix}.{expert}.{name}.weight", part
        elif len(rows) == chunk.shape[0]:
            yield chunk.name, rows
        else:
            if chunk.start == 0:
                self._unfinished = rows.new_empty(chunk.shape)
            self._unfinished[chunk.start : chunk.stop] = rows
            if chunk.stop == chunk.shape[0]:
                whole, self._unfinished = self._unfinished, torch.empty(0)
                yield chunk.name, whole


@dataclass
class _HostUpdate(base.WeightTransferUpdateInfo):
    name: str
    data: np.ndarray


class _HostEngine(base.WeightTransferEngine):
    init_info_cls = base.WeightTransferInitInfo
    update_info_cls = _HostUpdate

    def init_transfer_engine(self, init_info: Any) -> None:
        """Each update carries its own bytes."""

    def start_weight_update(self) -> None:
        initialize_layerwise_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(self.parse_update_info(update_info))  # without the base class's wait for a GPU

    def receive_weights(self, update_info: _HostUpdate) -> None:
        self.model.load_weights([(update_info.name, torch.tensor(update_info.data))])

    def finish_weight_update(self) -> None:
        finalize_layerwise_reload(self.model, self.model_config)
        vllm_patches.repack_cpu_weights(self.model)

    def shutdown(self) -> None:
        """Nothing is held open."""


def _unpacking(engine: Any) -> type:
    class Unpacking(engine):
        model: Any
        plan: tuple[Sequence[Bucket], frozenset[str]]

        def start_weight_update(self) -> None:
            self.loader = _Loader(self.model, *self.plan)
            vllm_patches.clear_deepstack_scratch(self.model)
            super().start_weight_update()

        def receive_weights(self, update_info: Any) -> None:
            model, self.model = self.model, self.loader
            try:
                super().receive_weights(update_info)
            finally:
                self.model = model

    return Unpacking


class WorkerExtension:
    """Mixed into vLLM's workers. Naming it also makes each of them import this module."""

    weight_transfer_engine: Any

    def expect_buckets(self, buckets: Sequence[Bucket], expert_tensors: frozenset[str]) -> None:
        """Tells this worker how the weights that it will be sent are laid out."""
        self.weight_transfer_engine.plan = buckets, expert_tensors

    def refit_problem(self, checksums: list[int]) -> str | None:
        """None if the checksums agree and every parameter was loaded; otherwise, what is wrong."""
        engine = self.weight_transfer_engine
        try:
            engine.loader.receipt.require_checksums(checksums)
            engine.loader.receipt.require_loaded(name for name, _ in engine.model.named_parameters())
        except RunError as error:
            return str(error)
        return None


for _name, _engine in {"host": _HostEngine, "ipc": IPCWeightTransferEngine, "nccl": NCCLWeightTransferEngine}.items():
    WeightTransferEngineFactory.register_engine(f"nemo_ext_{_name}", _unpacking(_engine))
