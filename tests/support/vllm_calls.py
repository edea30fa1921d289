"""Drives vLLM's GPU-only code on a CPU. Everything here runs in a process of its own."""

import dataclasses
import inspect
import multiprocessing
import os
import queue
import types
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import torch

from nemo_ext.inference.vllm_options import Nodes, vllm_arguments
from nemo_ext.models.buckets import checksum, fill_buckets
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.runtime.handles import InProcess
from nemo_ext.trainer.connection import Connection
from tests.support.models import assert_same_weights, engine_settings, rows_from, weights_in

TRANSFER = "vllm.distributed.weight_transfer"


@contextmanager
def in_a_fresh_process():
    with (
        mock.patch.dict(os.environ, VLLM_NO_USAGE_STATS="1"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        yield lambda function, *args: pool.submit(function, *args).result(120)


class _Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.received = {}

    def load_weights(self, weights):
        self.received |= dict(weights)  # kept without a copy, as vLLM's layerwise reload does
        return {name for name, _ in weights}


class _VllmWorker:
    """Calls on a transfer engine what vLLM's worker would."""

    def __init__(self, engine):
        self._engine = engine

    def init_weight_transfer_engine(self, init_info):
        self._engine.init_transfer_engine(self._engine.parse_init_info(init_info))

    def __getattr__(self, name):
        return getattr(self._engine, name)


def _refit(recipe, transport, patches):
    from vllm.config.weight_transfer import WeightTransferConfig

    from nemo_ext.inference import vllm_receiver
    from nemo_ext.trainer.vllm_sender import open_sender

    model, weights = Pretrained(recipe.model.path), weights_in(Path(recipe.model.path))
    plan, sent = model.buckets(recipe.model.dtype, recipe.train.bucket_bytes), []

    def stream():
        reused = torch.empty(max(bucket.size for bucket in plan), dtype=torch.uint8)
        for index, (bucket, data) in enumerate(fill_buckets(plan, rows_from(weights))):
            sent.append(checksum(data))
            yield str(index), reused[: bucket.size].copy_(data)

    patches |= {
        "torch.accelerator.synchronize": lambda: None,
        "torch.accelerator.current_device_index": lambda: 0,
        "torch.cuda.current_stream": mock.Mock(),
    }
    config = mock.Mock(parallel_config=types.SimpleNamespace(data_parallel_index=0, world_size=1, rank=0))
    with ExitStack() as stack:
        for target, replacement in patches.items():
            stack.enter_context(mock.patch(target, replacement))
        backend, create = (
            WeightTransferConfig(backend=f"nemo_ext_{transport}"),
            vllm_receiver.WeightTransferEngineFactory.create_engine,
        )
        engines = [create(backend, config, torch.device("cpu"), _Model()) for _ in range(2)]
        for engine in engines:
            engine.plan = plan, model.expert_tensors
        handles = [InProcess(_VllmWorker(engine)) for engine in engines]
        open_sender(Connection(transport, handles, 1, "127.0.0.1"), 0, plan, stream).send_weights()

    for name in model.expert_tensors:
        prefix, _, kind = name.rpartition(".")
        for expert, matrix in enumerate(weights.pop(name)):
            parts = {"down": matrix} if kind == "down_proj" else {"gate": matrix[:, :96], "up": matrix[:, 96:]}
            weights |= {f"{prefix}.{expert}.{part}_proj.weight": tensor.T for part, tensor in parts.items()}
    for engine in engines:
        engine.loader.receipt.require_checksums(sent)
        assert_same_weights(engine.model.received, weights)
    return "every tensor arrived"


def nccl_refit(recipe):
    inboxes = {1: queue.Queue(), 2: queue.Queue()}  # two replicas of one rank, after the sender

    def communicator(master_address, master_port, rank, world_size, device):
        assert world_size == 3

        def broadcast(tensor, src, stream):
            for inbox in inboxes.values() if rank == src else ():
                inbox.put(tensor.clone())
            if rank != src:
                tensor.copy_(inboxes[rank].get(timeout=10))

        return types.SimpleNamespace(broadcast=broadcast)

    return _refit(recipe, "nccl", {f"{TRANSFER}.nccl_common.stateless_init_process_group": communicator})


def ipc_refit(recipe):
    shared, empty = [], torch.empty

    def share(tensor):
        shared.append(tensor)
        return None, (0,) * 15

    patches = {
        "torch.empty": lambda *args, device=None, **kwargs: empty(*args, **kwargs),
        "torch.cuda.get_device_properties": lambda index: types.SimpleNamespace(uuid="one GPU"),
        "torch.cuda.ipc_collect": lambda: None,
        f"{TRANSFER}.packed_tensor.reduce_tensor": share,
        f"{TRANSFER}.packed_tensor.PackedBufferImporter.rebuild": lambda self, handle: shared[-1],
    }
    outcome = _refit(recipe, "ipc", patches)
    assert len(shared) == 1  # one buffer, however many buckets
    return outcome


def gpu_arguments(recipe):
    from vllm import EngineArgs

    parsed = dataclasses.asdict(
        EngineArgs(**vllm_arguments(engine_settings(recipe), Pretrained(recipe.model.path), Nodes(2, 1, "host", 1)))
    )
    return {key: parsed[key] for key in ("enable_sleep_mode", "nnodes")} | parsed["weight_transfer_config"]


def sleep_calls():
    import vllm

    from nemo_ext.inference.vllm_engine import VllmEngine

    engine = VllmEngine.__new__(VllmEngine)
    engine._llm = mock.Mock()
    engine.sleep()
    engine.wake_up("weights")
    engine.wake_up("kv_cache")
    bound = [
        inspect.signature(getattr(vllm.LLM, name)).bind(None, *args, **kwargs)
        for name, args, kwargs in engine._llm.mock_calls
    ]
    return [call.kwargs or dict(list(call.arguments.items())[1:]) for call in bound]
