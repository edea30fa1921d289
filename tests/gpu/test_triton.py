"""The Triton kernels: against float64 in the interpreter or on a GPU, and compiled for an H100."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

from nemo_ext.commands.selftest.loss import check_loss, loss_errors
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.models.kernels import logprobs

ON_GPU = torch.cuda.is_available()
WIDE = {"clip_low": 0.2, "clip_high": 0.2}
ALGORITHMS = [
    {"name": "grpo", "entropy_coef": 0.1},
    {"name": "gspo"} | WIDE,
    {"name": "gspo_token"} | WIDE,
    {"name": "cispo", "clip_high": 0.2},
    {"name": "cispo", "ratio": "sequence"} | WIDE,
    {"name": "grpo", "dual_clip": 1.3},
]


@pytest.fixture(scope="module")
def process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn" if ON_GPU else "forkserver")) as p:
        yield lambda function, *args: p.submit(function, *args).result(300)


def in_small_slices(*args):
    logprobs.SLICE_LOGITS.update(cpu=2**17, cuda=2**17)
    return loss_errors(*args)


@pytest.mark.gpu_check
@pytest.mark.parametrize("place", [pytest.param("GPU", marks=pytest.mark.gpu) if ON_GPU else "interpreter"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("seed", range(len(ALGORITHMS)))
def test_random_shapes_match_float64_gradients_included(seed, dtype, place, process):
    random = np.random.default_rng(seed)
    lengths = [1, *random.integers(1, 60, 7).tolist(), *[2100] * (seed == 1)]
    width, vocab = int(random.choice([24, 64, 100, 128])), int(random.integers(20, 500 if seed == 1 else 2600))
    errors = process(in_small_slices, "triton", lengths, width, vocab, dtype, AlgorithmSettings(**ALGORITHMS[seed]))
    print(errors)
    # From bf16 inputs the sums are still fp32. Only the gradients are rounded.
    assert all(e < (1e-2 if dtype == torch.bfloat16 and "gradient" in name else 1e-5) for name, e in errors.items())


@pytest.mark.gpu_check
@pytest.mark.gpu
def test_the_real_vocabulary_on_a_gpu():
    check = check_loss("loss", "triton")
    assert check.outcome == "passed", check.detail


def compiled_for_sm90():
    import triton
    from triton.backends.compiler import GPUTarget

    from nemo_ext.models.kernels import triton_head, triton_loss

    def build(kernel, types, constants):
        options = {name: constants.pop(name) for name in ("num_warps", "num_stages") if name in constants}
        signature = dict(zip(kernel.arg_names, [*types.split(), *["constexpr"] * len(constants)], strict=True))
        # As at run time, where pointers are aligned and the real vocabulary's slices are multiples of 16.
        aligned = [index for index, (name, kind) in enumerate(signature.items()) if "*" in kind or name == "rows"]
        source = triton.compiler.ASTSource(
            kernel, signature, constants, {(i,): [["tt.divisibility", 16]] for i in aligned}
        )
        binary = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
        return binary.asm["ptx"], binary.metadata.shared

    built = {}
    for name, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32)):
        settings, head = triton_head.launch_settings(dtype, True) | {"WIDTH": 2048}, f"*{name} *{name} *i64 *u8 *fp32"
        built[name, "forward"] = build(triton_head.statistics_kernel, f"{head} i32 i32 fp32", settings | {"PART": 1024})
        built[name, "backward"] = build(triton_head.gradient_kernel, f"{head} *{name} i32 i32 fp32", dict(settings))
    for flag in (False, True):
        constants = {"BY_ANSWER": flag, "CLIPS_WEIGHT": not flag, "BLOCK": triton_loss.BLOCK}
        types = "*fp32 *fp32 *fp32 *i64 *fp32 *fp32 *u8 fp32 fp32 fp32"
        built["fp32", f"objective {flag}"] = build(triton_loss.objective_kernel, types, constants)
    built["fp32", "spread"] = build(triton_loss.spread_kernel, "*fp32 *i64 *fp32", {"BLOCK": triton_loss.BLOCK})
    return built


def test_every_kernel_compiles_for_an_h100(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        built = pool.submit(compiled_for_sm90).result(600)
    for (dtype, _), (ptx, shared_memory) in built.items():
        assert "sm_90" in ptx and shared_memory <= 227 * 1024 and "tf32" not in ptx
        assert ("wgmma" in ptx and ".f32.bf16.bf16" in ptx and "cp.async" in ptx) == (dtype == "bf16")
