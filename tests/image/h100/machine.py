"""Runs engines in processes where vLLM's GPU build believes that it has eight H100s."""

import ctypes
import gc
import importlib
import importlib.util
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

MEMORY = 81559 * 2**20
_NAME = "NVIDIA H100 80GB HBM3"
# The driver's functions that vLLM's extensions link to.
_DRIVER_FUNCTIONS = """
    CtxGetCurrent CtxSetCurrent DeviceGetAttribute DevicePrimaryCtxRetain GetErrorString GetProcAddress_v2 Init
    MemAddressFree MemAddressReserve MemCreate MemGetAllocationGranularity MemMap MemRelease MemSetAccess MemUnmap
    PointerGetAttribute TensorMapEncodeTiled
"""
_NO_DEVICE = 100  # the driver's error code
_CACHES = ("VLLM_CACHE_ROOT", "FLASHINFER_WORKSPACE_BASE", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_SLOW_IMPORTS = (
    *("tests.image.h100.steps", "nemo_ext.inference.vllm_receiver", "vllm.entrypoints.llm", "vllm.v1.engine.core"),
    *(f"vllm.model_executor.models.{name}" for name in ("qwen3_vl_moe", "qwen3_5", "qwen3_5_mtp", "qwen2_vl")),
    *("vllm.compilation.backends", "vllm.compilation.passes.fusion.allreduce_rms_fusion", "vllm.entrypoints.launchers"),
    *("vllm.device_allocator.cumem", "vllm.v1.attention.backends.flash_attn", "vllm.v1.attention.backends.gdn_attn"),
    *(f"transformers.models.qwen3_vl.{part}_qwen3_vl" for part in ("processing", "video_processing")),
)


@contextmanager
def h100s(scratch):
    """Yields a function that calls `steps.run` in a new process with the GPUs, and returns its `Outcome`.

    vLLM keeps settings in globals, so each call is forked from one process that has only done the imports.
    """
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, _pretend, (Path(scratch),)) as pool:
        yield lambda *args, **options: pool.submit(_run_in_a_fork, *args, **options).result()


def _run_in_a_fork(*args, **options):
    from tests.image.h100.steps import run

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(run, *args, **options).result()


def _pretend(scratch):
    os.environ.update({name: str(scratch / name.lower()) for name in _CACHES})
    os.environ.update(FLASHINFER_CUDA_ARCH_LIST="9.0a", VLLM_NO_USAGE_STATS="1", OMP_NUM_THREADS="1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
    _load_empty_driver(scratch)
    _answer_for_torch()
    _answer_for_vllm()
    for name in _SLOW_IMPORTS:
        importlib.import_module(name)
    gc.freeze()


def _load_empty_driver(scratch):
    source = "".join(f"int cu{name}() {{ return {_NO_DEVICE}; }}\n" for name in _DRIVER_FUNCTIONS.split())
    library = scratch / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{library.name}", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=source, text=True, check=True)
    ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


def _answer_for_torch():
    import torch

    properties = SimpleNamespace(name=_NAME, major=9, minor=0, total_memory=MEMORY, uuid="0", is_integrated=False)
    vars(properties).update(multi_processor_count=132, max_threads_per_multi_processor=2048, warp_size=32)
    vars(properties).update(shared_memory_per_block_optin=227 * 1024, regs_per_multiprocessor=2**16)
    answers = {"get_device_properties": properties, "get_device_capability": (9, 0), "get_device_name": _NAME}
    _give_answers(torch.cuda, **answers, current_device=0)
    _give_answers(torch.accelerator, current_device_index=0, max_memory_allocated=0, empty_cache=None, synchronize=None)


def _answer_for_vllm():
    """vLLM picks its platform on import, by asking its own copy of NVML's bindings. So those are loaded first."""
    import triton.backends

    package = Path(importlib.util.find_spec("vllm").origin).parent
    spec = importlib.util.spec_from_file_location("vllm.third_party.pynvml", package / "third_party" / "pynvml.py")
    nvml = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(nvml)
    _give_answers(nvml, nvmlInit=None, nvmlShutdown=None, nvmlDeviceGetCount=8, nvmlDeviceGetHandleByIndex=0)
    _give_answers(nvml, nvmlDeviceGetName=_NAME, nvmlDeviceGetCudaComputeCapability=(9, 0))
    _give_answers(nvml, nvmlDeviceGetMemoryInfo=SimpleNamespace(total=MEMORY))

    with mock.patch.object(triton.backends.backends["nvidia"].driver, "is_active", return_value=True):
        importlib.import_module("vllm.third_party").pynvml = nvml
        cuda = importlib.import_module("vllm.platforms.cuda")
        _give_answers(cuda, _cuda_device_count_stateless=8)
        _give_answers(cuda.CudaPlatformBase, is_pin_memory_available=False)
        importlib.import_module("vllm.triton_utils")

    from vllm.platforms import current_platform

    from nemo_ext.compat.vllm_patches import inspect_models_in_this_process

    assert current_platform.is_cuda(), "this needs vLLM's GPU build, which is in the image's environment"
    inspect_models_in_this_process()


def _give_answers(owner, **answers):
    for name, answer in answers.items():
        setattr(owner, name, lambda *_, _answer=answer, **__: _answer)
