"""Each patch of a dependency is still needed by the installed version."""

import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from nemo_ext import compat
from nemo_ext.compat import (
    megatron_fusions,
    megatron_importing,
    megatron_on_cpu,
    megatron_pipeline,
    megatron_saving,
    ray_patches,
    transformers_patches,
    vllm_failures,
    vllm_patches,
)
from nemo_ext.config.requirements import installed_version
from tests.support.command import REPOSITORY

PATCHES = [importlib.import_module(f"{compat.__name__}.{each.name}") for each in pkgutil.iter_modules(compat.__path__)]


def version_in_the_image(package):
    pins = (REPOSITORY / "containers" / "requirements.txt").read_text()
    return re.search(rf"^{package}(?:\[.*])?==([\w.]+)", pins, re.MULTILINE)[1]


def source_of(package, path):
    return (Path(importlib.util.find_spec(package).submodule_search_locations[0]) / path).read_text()


@pytest.mark.parametrize("patches", PATCHES)
def test_the_patches_name_the_versions_that_are_installed(patches):
    """This test fails after a dependency's upgrade: see which patches it still needs, and then update `NEEDED_BY`."""
    assert patches.NEEDED_BY
    for package, versions in patches.NEEDED_BY.items():
        assert (installed_version(package) or version_in_the_image(package)) in SpecifierSet(versions)


@pytest.mark.parametrize(
    ("patch", "package", "path", "cause"),
    [
        (
            transformers_patches.with_torch_delta_rule,
            "transformers",
            "models/qwen3_5/modeling_qwen3_5.py",
            'fallback("chunk_gated_delta_rule", "fla")',
        ),
        (vllm_patches.patch_video_preprocessing, "vllm", "model_executor/models/qwen3_vl.py", "non_video_mm_kwargs"),
        (
            vllm_patches.patch_video_preprocessing,
            "vllm",
            "model_executor/models/idefics3.py",
            "get_number_of_image_patches(",
        ),
        (ray_patches.disable_auto_init, "ray", "_private/auto_init_hook.py", "if enable_auto_connect and"),
        (ray_patches.known_address, "ray", "_private/services.py", "node_ip_address_from_perspective(address)"),
        (ray_patches.without_api_server, "ray", "_private/node.py", "self.start_api_server("),
        (ray_patches.on_loopback, "ray", "_private/services.py", "ray_constants.ENABLE_RAY_CLUSTER"),
        (ray_patches.without_sigterm_handler, "ray", "_private/worker.py", "utils.set_sigterm_handler("),
        (vllm_patches.accept_interpreted_triton, "vllm", "triton_utils/importing.py", '"cpu" in backends'),
        (
            vllm_patches.abort_with_outputs,
            "vllm",
            "v1/engine/output_processor.py",
            "if req_state.queue is not None and",
        ),
        (
            vllm_patches.begin_reload,
            "vllm",
            "model_executor/model_loader/reload/layerwise.py",
            "def _layerwise_process",
        ),
        (vllm_failures.ReplyReader, "vllm", "v1/executor/multiproc_executor.py", "for mq in response_mqs:"),
        (megatron_importing.lean_imports, "megatron", "core/timers.py", "import wandb"),
        (megatron_importing.lean_imports, "megatron", "core/jit.py", "jit_fuser = torch.compile"),
        (
            megatron_pipeline.schedule_arguments,
            "megatron",
            "core/pipeline_parallel/p2p_communication.py",
            "recv_prev_shape, recv_next_shape = self._communicate_shapes(",
        ),
        (megatron_saving.save_with_group, "megatron", "core/dist_checkpointing/strategies/torch.py", "if HAVE_NVRX:"),
        (
            megatron_fusions.skip_apex_check,
            "megatron",
            "core/tensor_parallel/layers.py",
            "gradient_accumulation_fusion and not _grad_accum_fusion_available",
        ),
        (
            vllm_patches.run_dummy_batches_when_idle,
            "vllm",
            "v1/engine/core_client.py",
            "model_executed = self.engine_core.step_fn()",
        ),
        (vllm_patches.inspect_models_in_this_process, "vllm", "model_executor/models/registry.py", "= _run_in_subp"),
        (vllm_patches.finish_batches_in_flight, "vllm", "v1/engine/core.py", "def step_with_batch_queue"),
        (
            vllm_patches.clear_deepstack_scratch,
            "vllm",
            "model_executor/models/qwen3_vl.py",
            "self.deepstack_input_embeds = [",
        ),
        (
            megatron_on_cpu.adapt_megatron,
            "megatron",
            "core/distributed/param_and_grad_buffer.py",
            "torch.cuda.current_device()",
        ),
        (
            megatron_on_cpu.avoid_transformer_engine,
            "megatron",
            "core/optimizer/__init__.py",
            "import FusedAdam as Adam",
        ),
        (
            megatron_on_cpu.cuda_tensor_methods,
            "megatron",
            "core/optimizer/distrib_optimizer.py",
            "'torch.cuda.FloatTensor'",
        ),
    ],
    ids=lambda value: value.__name__ if inspect.isfunction(value) else "",
)
def test_what_a_patch_works_round_is_still_in_the_library(patch, package, path, cause):
    assert cause in source_of(package, path), f"{patch.__name__} may no longer be needed"


def test_vllm_still_lacks_what_expert_parallelism_needs_on_a_cpu():
    assert "expert_map[" not in source_of("vllm", "model_executor/layers/fused_moe/experts/cpu_moe.py")
    assert "all_gatherv" not in source_of("vllm", "distributed/device_communicators/cpu_communicator.py")


def test_vllm_has_the_settings_that_the_docs_name_for_serving_an_adapter_with_experts():
    page = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    assert "`--enable-mixed-moe-lora-format`" in page and "`is_3d_lora_weight`" in page
    assert '"--enable-mixed-moe-lora-format"' in source_of("vllm", "engine/arg_utils.py")
    assert "is_3d_lora_weight" in source_of("vllm", "lora/request.py")
