"""What a worker's process needs on a real cluster: versions, signals and allocators."""

import subprocess
import sys

import pytest
import torch

from nemo_ext.config.loading import load_recipe
from nemo_ext.config.requirements import packages_for, require
from nemo_ext.core.errors import UserError
from nemo_ext.inference.vllm_options import ReplicaNodes, vllm_arguments, vllm_environment
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.system.allocator import pin_exact_sizes, use_expandable_segments, without_expandable_segments
from tests.support.command import REPOSITORY
from tests.support.models import engine_settings, recipe_for

IMAGE = dict(line.split("==") for line in (REPOSITORY / "containers" / "requirements.txt").read_text().split())
IMAGE["megatron-bridge"] = "0.8.0"


def require_with(monkeypatch, versions, *overrides):
    monkeypatch.setattr("nemo_ext.config.requirements.installed_version", (IMAGE | versions).get)
    require(packages_for(load_recipe("qwen3-vl-30b-a3b-grpo-geo3k", ["monitor.wandb_project=p", *overrides])))


@pytest.mark.parametrize(
    ("package", "version", "message"),
    [
        ("vllm", None, "has none: pip install vllm"),
        ("vllm", "0.33.0", r"needs vllm==0\.32\.\*"),
        ("megatron-core", "0.22.0rc1", "has 0.22.0rc1"),
        ("megatron-bridge", None, "has none: .*containers/install.sh"),
        ("megatron-bridge", "0.9.0", "has 0.9.0"),
        ("transformer-engine", "2.20.0", "has 2.20.0"),
        ("transformer-engine", "2.22.0", "has 2.22.0"),
        ("transformers", "5.24.0", "has 5.24.0"),
        ("transformers", "5.21.0", "megatron-bridge needs transformers>=5.21.1"),
        ("wandb", None, "has none: pip install wandb"),
    ],
)
def test_a_library_that_is_missing_too_old_or_too_new_is_named(package, version, message, monkeypatch):
    with pytest.raises(UserError, match=message):
        require_with(monkeypatch, {package: version}, "model.layers=auto")
    require_with(monkeypatch, {"vllm": "0.32.0+cpu", "transformer-engine": "2.21.0.dev0+3f2a"})


def test_deepep_is_required_only_by_a_recipe_that_uses_it(monkeypatch):
    require_with(monkeypatch, {})
    with pytest.raises(UserError, match=r"needs deep-ep.*containers/deepep\.sh.*parallel\.dispatcher=alltoall"):
        require_with(monkeypatch, {}, "parallel.dispatcher=deepep")
    require_with(monkeypatch, {"deep-ep": "1.2.1+567632d"}, "parallel.dispatcher=deepep")
    require_with(monkeypatch, {"transformers": "5.19.0"}, "model.provider=direct")


def test_the_image_keeps_its_overrides_and_leaves_the_fabric_to_the_site():
    folder = REPOSITORY / "containers"
    (override,) = (line for line in (folder / "overrides.txt").read_text().splitlines() if not line.startswith("#"))
    assert override == f"nvidia-cublas=={IMAGE['nvidia-cublas']}"
    dockerfile = (folder / "Dockerfile").read_text()
    assert "MELLANOX" not in dockerfile and "-cudnn-" not in dockerfile


def test_a_blocked_sigterm_stays_blocked_in_processes_that_multiprocessing_starts():
    program = """
import multiprocessing, os, signal, time
from nemo_ext.system.processes import keep_signals_blocked
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
keep_signals_blocked()
child = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(0.2,))
child.start()
os.kill(child.pid, signal.SIGTERM)
child.join()
print(child.exitcode)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "0\n"


@pytest.fixture
def allocator_settings():
    before = torch._C._accelerator_getAllocatorSettings()
    torch._C._accelerator_setAllocatorSettings("max_split_size_mb:512,expandable_segments:True")
    yield torch._C._accelerator_getAllocatorSettings
    torch._C._accelerator_setAllocatorSettings(before)


def test_expandable_segments_can_be_turned_off_for_cuda_ipc(allocator_settings, monkeypatch, model_dir):
    with without_expandable_segments():
        within = allocator_settings()
    after = allocator_settings()
    assert [within, after] == [f"max_split_size_mb:512,expandable_segments:{value}" for value in (False, True)]
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", after)
    assert vllm_environment(engine_settings(recipe_for(model_dir)), "")["PYTORCH_CUDA_ALLOC_CONF"] == within


@pytest.mark.parametrize(
    ("given", "used"),
    [
        ("", "expandable_segments:True"),
        ("max_split_size_mb:512", "max_split_size_mb:512,expandable_segments:True"),
        ("expandable_segments:False", "expandable_segments:False"),
    ],
)
def test_a_rank_gets_expandable_segments_unless_the_user_chose_and_never_for_ipc(given, used, allocator_settings):
    torch._C._accelerator_setAllocatorSettings(given)
    use_expandable_segments()
    with without_expandable_segments():
        assert allocator_settings() == used.replace("True", "False")
    assert allocator_settings() == used


def test_exact_pinning_keeps_the_users_allocator_settings(allocator_settings):
    before = allocator_settings()
    pin_exact_sizes()
    pin_exact_sizes()
    assert allocator_settings() == f"{before},pinned_max_round_threshold_mb:1,pinned_max_cached_size_mb:1"


def test_vllms_route_store_holds_four_times_what_its_cache_can(qwen_dir):
    def store(*overrides):
        recipe = load_recipe("qwen3-vl-30b-a3b-grpo-geo3k", [f"model.path={qwen_dir}", "rollout.tensor=2", *overrides])
        return vllm_arguments(engine_settings(recipe), Pretrained(qwen_dir), ReplicaNodes())["aux_output_config"][
            "max_bytes"
        ]

    tokens = 0.7 * 80e9 / (48 * 2 * 2 * 128 * 2)  # layers, keys and values, a rank's heads, their size, bf16
    assert store() == pytest.approx(4 * tokens * 48 * 8)
    assert store("rollout.vllm_options={aux_output_config: {max_bytes: 5}}") == 5
