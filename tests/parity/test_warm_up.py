"""The trainer's warm-up, and the compiled kernels that it keeps. `tests/image/test_waste.py` counts compilations."""

import shutil
from unittest import mock

import torch.distributed as dist

from nemo_ext.trainer.compile_cache import caches_kept_in
from tests.support.batches import mixed_groups
from tests.support.models import recipe_for
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import Reference, relative_errors


def warm_up_backwards_then_train(trainer, worker, groups):
    """The last stage warms up while the first does nothing, which would hang if it needed the first."""
    layer, passes = worker.stage.chunks[0].decoder.layers[0], []
    layer.pre_mlp_layernorm.weight.register_hook(passes.append)
    for rank in (1, 0):
        if rank == worker.rank:
            worker.warm_up(None)
        dist.barrier()
    assert len(passes) == 3 and not any(each.main_grad.any() for each in worker.stage.parameters())
    return gradients(trainer, worker, *worker.algorithm.annotate(groups))


def test_each_stage_warms_up_alone_and_leaves_training_unchanged(hybrid):
    settings = "parallel.pipeline=2 train.overlap_grad_reduce=true train.overlap_param_gather=true"
    recipe = recipe_for(hybrid.folder, "train.micro_batch_tokens=300", *settings.split())
    groups = mixed_groups(hybrid)[:2]
    ours = on_ranks(recipe, warm_up_backwards_then_train, groups)
    assert max(relative_errors(ours, Reference(hybrid.folder).grpo(groups, 1, hybrid.banned_ids)[1]).values()) < 1e-4


def compile_a_kernel():
    import triton
    from triton.backends.compiler import GPUTarget

    from nemo_ext.models.kernels.triton_dither import dithered_sum_kernel

    kernel = dithered_sum_kernel
    signature = dict(zip(kernel.arg_names, ["*i16"] * 3 + ["i32", "fp32"] + ["constexpr"] * 3, strict=True))
    source = triton.compiler.ASTSource(kernel, signature, {"WIDTH": 64, "MULTIPLIER": 3, "BLOCK": 128})
    with mock.patch.object(source, "make_ir", wraps=source.make_ir) as compiling:
        return triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["cubin"], compiling.called


def test_triton_on_another_node_loads_the_kept_kernel(tmp_path, monkeypatch):
    def job(node):
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / node))
        with caches_kept_in(tmp_path / "run" / "stage-0.tar.gz", writes=True):
            return compile_a_kernel()

    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR", raising=False)
    binary, compiled = job("first")
    shutil.rmtree(tmp_path / "first")
    assert compiled and job("second") == (binary, False)

    archive = tmp_path / "run" / "stage-0.tar.gz"
    archive.write_bytes(archive.read_bytes()[:-9])
    assert job("third")[1] and not job("fourth")[1]  # a damaged archive is replaced
