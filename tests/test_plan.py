"""The plan against what real ranks allocate, and the rehearsal."""

import json
import re
import shutil

import pytest
import torch

from nemo_ext.commands.plan import make_plan
from nemo_ext.commands.rehearse import shrink
from nemo_ext.config.loading import load_recipe, shipped_recipes
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.released import RELEASED
from nemo_ext.plan.activations import decoder_activations
from nemo_ext.plan.memory import estimate_memory
from tests.support.batches import plain, write_rows
from tests.support.clips import write_clip
from tests.support.command import nemo_ext
from tests.support.judge_server import JudgeServer
from tests.support.models import recipe_for
from tests.support.ranks import on_ranks

REFERENCE = "qwen3-vl-30b-a3b-grpo-geo3k"
PARAMETERS = {
    "qwen3-vl-235b": 235_670_022_896,
    "qwen3-vl-30b": 31_070_754_032,
    "qwen3-vl-8b": 8_767_123_696,
    "qwen2.5-vl-7b": 8_292_166_656,
    "qwen2-vl-2b": 2_208_985_600,
    "qwen3-30b": 30_532_122_624,
    "qwen3.5-0.8b": 852_985_920,
    "qwen3.5-35b": 35_107_181_936,
    "qwen3.5-122b": 122_562_817_776,
    "qwen3.5-397b": 396_802_360_816,
}
CLUSTER_RECIPES = [name for name in shipped_recipes() if name.startswith("qwen")]


@pytest.mark.parametrize("name", CLUSTER_RECIPES)
def test_every_cluster_recipe_plans_offline_and_fits(name, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)
    estimate = make_plan(load_recipe(name)).estimate
    assert estimate.fits and estimate.peak < 80e9
    assert estimate.parameters == next(count for size, count in PARAMETERS.items() if name.startswith(size))


@pytest.mark.slow
def test_the_235b_does_not_fit_one_node_and_each_proposal_does(tmp_path):
    arguments = ["qwen3-vl-235b-a22b-grpo-geo3k", "cluster.nodes=1", "parallel.pipeline=1"]
    plan = json.loads(nemo_ext("plan", *arguments, "--json", cwd=tmp_path))
    assert plan["fits"] is False and plan["proposals"]
    assert all(make_plan(load_recipe(arguments[0], arguments[1:] + more)).estimate.fits for more in plan["proposals"])


def test_the_built_in_dimensions_are_the_released_configs(real_files, tmp_path):
    configs = {"30B-A3B": "30B-A3B-Instruct/config.json", "235B-A22B": "other_configs/235B-A22B-Instruct.config.json"}
    for size, path in configs.items():
        shutil.copyfile(real_files / "qwen3_vl" / path, tmp_path / "config.json")
        expected = Pretrained(tmp_path).tensor_shapes
        (tmp_path / "config.json").write_text(json.dumps(RELEASED[f"Qwen/Qwen3-VL-{size}-Instruct"]))
        assert Pretrained(tmp_path).tensor_shapes == expected


def storage_bytes(tensors, but_not=()):
    sizes = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    return sum(
        size for address, size in sizes.items() if address not in {t.untyped_storage().data_ptr() for t in but_not}
    )


def allocations(trainer, worker):
    list(worker.optimizer.shards())
    weights = list(worker.stage.parameters())
    mine = {
        "weights": storage_bytes(weights),
        "gradients": storage_bytes(worker.optimizer.gradient_buffers()),
        "optimizer": storage_bytes(worker.optimizer.state_tensors(), but_not=weights),
    }
    everyone = [None] * worker.layout.ranks
    torch.distributed.all_gather_object(everyone, mine)
    return everyone


@pytest.mark.parametrize(
    "layout",
    [
        "model.dtype=float32",
        "parallel.tensor=2 model.freeze=[vision,router]",
        "parallel.expert=2",
        "parallel.pipeline=2 parallel.stage_layers=[3,1]",
        "parallel.tensor=2 parallel.expert=2 cluster.cpu_ranks=4",
    ],
)
def test_weights_gradients_and_optimizer_are_within_two_percent(layout, model):
    recipe = recipe_for(model.folder, "model.dtype=bfloat16", *layout.split())
    estimate = estimate_memory(recipe, model)
    for rank, measured in enumerate(on_ranks(recipe, allocations)):
        planned = estimate.stages[rank * estimate.layout.pipeline // estimate.layout.ranks]["train"]
        print(max(abs(planned[part] / size - 1) for part, size in measured.items()))
        assert {part: planned[part] for part in measured} == pytest.approx(measured, rel=0.02)


def saved_by_the_decoder(trainer, worker):
    saved, weights, (chunk,) = [], list(worker.stage.parameters()), worker.stage.chunks
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
    )
    chunk.decoder.register_forward_pre_hook(lambda *_: hooks.__enter__())
    chunk.decoder.register_forward_hook(lambda *_: hooks.__exit__())
    answers = [plain(range(20, 276), range(30 + index, 63 + index)) for index in range(8)]
    metrics = trainer.train(worker.algorithm.annotate([TrajectoryGroup("", answers, list(range(8)))]), 0)
    return storage_bytes(saved, but_not=weights), metrics["train/computed_tokens"]


@pytest.mark.parametrize(
    "layout",
    [
        "model.dtype=float32",
        "model.dtype=bfloat16",
        "parallel.tensor=2 parallel.expert=2",
        "train.recompute=[attention]",
        "train.recompute=[attention,mlp]",
    ],
)
def test_the_activation_estimate_is_within_a_third_of_the_saved_tensors(layout, model):
    recipe = recipe_for(model.folder, "algorithm.group_size=8", *layout.split())
    measured, tokens = on_ranks(recipe, saved_by_the_decoder)
    planned = decoder_activations(recipe, model.shape, estimate_memory(recipe, model).layout, 0, tokens)
    print(f"estimate / measured = {planned / measured:.2f}")
    assert planned == pytest.approx(measured, rel=1 / 3)


@pytest.mark.parametrize("layout", ["model.dtype=bfloat16", "model.dtype=bfloat16 train.recompute=[attention]"])
def test_so_is_that_of_a_hybrid_but_for_the_cpus_own_recurrence(layout, tmp_path):
    write_demo_model(tmp_path, family="qwen3_5_moe")
    model, recipe = Pretrained(tmp_path), recipe_for(tmp_path, "algorithm.group_size=8", *layout.split())
    measured, tokens = on_ranks(recipe, saved_by_the_decoder, prepare=keep_only_what_flas_kernels_keep)
    planned = decoder_activations(recipe, model.shape, estimate_memory(recipe, model).layout, 0, tokens)
    print(f"estimate / measured = {planned / measured:.2f}")
    assert planned == pytest.approx(measured, rel=1 / 3)


def keep_only_what_flas_kernels_keep():
    """They keep their inputs, and compute the rest again."""
    from nemo_ext.models.kernels import delta_rule

    chunked = delta_rule.chunked

    def again(tokens, runs, states):
        def run(states, *parts):
            return chunked(delta_rule.DeltaRuleInputs(*parts), runs, states)

        return torch.utils.checkpoint.checkpoint(run, states, *tokens, use_reentrant=True)

    delta_rule.chunked = again


def test_a_plan_says_when_its_dimensions_were_never_checked():
    for name, is_checked in (("qwen2.5-vl-7b-grpo-geo3k", False), ("qwen3-vl-8b-grpo-geo3k", True)):
        assert any("unverified" in note for note in make_plan(load_recipe(name)).notes) != is_checked


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in shipped_recipes() if not name.endswith(("-2n", "-16n"))])
def test_every_shipped_recipe_rehearses(name, qwen_dir, real_files, tmp_path):
    """The reference recipe gets Qwen's tokenizer. The hub is offline, so for the others the demo's stands in."""
    problems = real_files / "geometry3k" / "problems.jsonl"
    if "refcoco" in name:
        image = str(problems.parent / "images" / "11.png")
        problems = write_rows(tmp_path / "boxes.jsonl", [{"problem": "circle", "image": image, "answer": [0, 0, 9, 9]}])
    if name.endswith("-video"):
        write_clip(tmp_path / "a.mp4", 50)
        problems = write_rows(tmp_path / "clips.jsonl", [{"problem": "Which?", "video": "a.mp4", "answer": "A"}])
    if name.endswith("-math"):
        problems = write_rows(tmp_path / "sums.jsonl", [{"problem": "2 + 2?", "expected_answer": "4"}])
    if name == "qwen3-vl-30b-a3b-dpo":
        problems = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "2 + 2?", "chosen": "4", "rejected": "5"}])
    local = [f"data.train={problems}", f"data.validation={problems}"] * (name in CLUSTER_RECIPES)
    local += [f"model.path={qwen_dir}"] * (name == REFERENCE)
    with JudgeServer() as judge:
        local += [f"rewards.0.options.base_url={judge.url}"] * (name == "tiny-judge")
        output = nemo_ext("rehearse", name, *local, "--out", "out", cwd=tmp_path)
    assert "The rehearsal passed. A gradient of norm" in output and (tmp_path / "out/run/hf/config.json").exists()
    if re.search(r"-a\d+b", name):
        not_covered = output.partition("did not cover")[2]
        tensor = 1 if name.endswith(("-4n", "-math")) else 2
        assert f"TP{tensor} PP{1 if '-a3b' in name else 2} EP2 DP2" in output
        assert re.search(r"parallel.expert: \d+ -> 2", output) and "Transformer Engine" in not_covered
        assert ("could not be fetched" in not_covered) == (name != REFERENCE)


@pytest.mark.parametrize("name", [name for name in CLUSTER_RECIPES if name.endswith("-2n")])
def test_a_two_node_recipe_rehearses_as_its_one_node_form_does_but_for_the_overlap(name):
    def rehearsed(name):
        recipe = load_recipe(name, ["run.dir=x", "description=x", "train.overlap_grad_reduce=true"])
        return shrink(recipe, make_plan(recipe).estimate.layout)[0]

    assert rehearsed(name) == rehearsed(name.removesuffix("-2n"))
