"""What a worker's process needs on a real cluster: versions, GPUs, signals, allocators and time."""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.loading import load_recipe
from nemo_ext.config.requirements import packages_for, require
from nemo_ext.core.errors import RunError, UserError, WorkerFailure
from nemo_ext.inference.vllm_options import ReplicaNodes, vllm_arguments, vllm_environment
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.runtime.actors import Supervision
from nemo_ext.runtime.handles import results
from nemo_ext.system.allocator import pin_exact_sizes, without_expandable_segments
from nemo_ext.trainer.rank import Rank
from tests.support.batches import mixed_groups
from tests.support.command import REPOSITORY, nemo_ext
from tests.support.models import engine_settings, recipe_for
from tests.support.ranks import on_ranks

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
    require_with(monkeypatch, {"transformers": "5.19.0"}, "model.provider=direct")


def test_the_image_keeps_its_overrides_and_leaves_the_fabric_to_the_site():
    folder = REPOSITORY / "containers"
    (override,) = (line for line in (folder / "overrides.txt").read_text().splitlines() if not line.startswith("#"))
    assert override == f"nvidia-cublas=={IMAGE['nvidia-cublas']}"
    dockerfile = (folder / "Dockerfile").read_text()
    assert "MELLANOX" not in dockerfile and "-cudnn-" not in dockerfile


def place_eight_gpus_and_outlast_a_timeout(logs):
    from nemo_ext.runtime import ray_placement as placement
    from nemo_ext.runtime.ray_actor import RayActor
    from nemo_ext.runtime.ray_session import private_ray

    recipe, supervision = load_recipe("tiny-grpo", ["cluster.gpus_per_node=8"]), Supervision(logs, 1, 60)
    with private_ray(Cluster()):
        slots = placement.gpu_slots(recipe.cluster, placement.checked_nodes(recipe.cluster, [], supervision))
        assert [slot.gpus[slot.index] for slot in slots] == ["2", "3", "4", "5", "8", "9", "10", "11"]
        actor = RayActor("slow disk", supervision)
        results([actor.create("tests.support.tools:SlowDisk", {})])
        results([actor.submit(Rank.load, 2)])
        with pytest.raises(WorkerFailure, match="stuck"):
            results([actor.submit(Rank.update, 2)])


def test_ranks_take_gpus_in_order_and_only_storage_gets_the_plans_time(tmp_path):
    program = f"import pathlib, {__name__} as t; t.place_eight_gpus_and_outlast_a_timeout(pathlib.Path.cwd())"
    gpus = {"CUDA_VISIBLE_DEVICES": "2,3,4,5,8,9,10,11", "RAY_OVERRIDE_RESOURCES": '{"GPU": 8}'}
    nemo_ext(cwd=tmp_path, env=gpus, python=("-c", program))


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


def tower_constants_after_a_move(trainer, worker):
    worker.stage.chunks[0].bfloat16().to("meta")
    tensors = (value for module in worker.stage.chunks[0].vision.modules() for value in vars(module).values())
    places = {(each.device.type, each.dtype) for each in tensors if torch.is_tensor(each)}
    return places, torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.allow_tf32


def test_the_towers_constants_move_with_it_in_fp32_and_cudnn_is_restrained(model_dir):
    assert on_ranks(recipe_for(model_dir), tower_constants_after_a_move) == ({("meta", torch.float32)}, False, False)


def errors_for_routes(trainer, worker, group, wrong_routes):
    shape, messages = worker.pretrained.shape, []
    for wrong in wrong_routes:
        routes = np.tile(np.arange(shape.top_k), (len(group.trajectories[0]) - 1, shape.layers, 1))
        routes[3, 2] = wrong
        damaged = replace(group, trajectories=[replace(group.trajectories[0], routes=routes)], rewards=[1])
        with pytest.raises(RunError) as error:
            trainer.train(worker.algorithm.annotate([damaged]), 0)
        messages.append(str(error.value))
    return messages


def test_a_replayed_route_with_a_repeated_or_unknown_expert_is_refused(model):
    wrong = [[1, 1], [0, model.shape.experts], [-1, 0]]
    messages = on_ranks(recipe_for(model.folder), errors_for_routes, mixed_groups(model)[2], wrong)
    assert all(f"layer 2 is {route}" in message for route, message in zip(wrong, messages, strict=True))


@pytest.mark.parametrize(("reason", "passes"), [("needs 2 GPU(s)", True), ("needs Chromium", False)])
def test_in_ci_only_hardware_and_third_party_data_excuse_a_skip(reason, passes, tmp_path):
    (tmp_path / "test_it.py").write_text(f"import pytest\ndef test_it():\n    pytest.skip({reason!r})\n")
    command = [sys.executable, "-m", "pytest", "-p", "tests.skips", "-p", "no:cacheprovider", tmp_path]
    done = subprocess.run(command, cwd=REPOSITORY, env=os.environ | {"CI": "true"}, capture_output=True)
    assert done.returncode == (0 if passes else 1)
