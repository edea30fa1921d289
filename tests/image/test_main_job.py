"""The 30B recipes as commands: real problems and processor, Bridge and Transformer Engine's layers, a tiny model."""

import json
import os

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from nemo_ext.config.loading import load_recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rollout.recorded import GroupReader, RecordedGroups
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.command import REPOSITORY, nemo_ext
from tests.support.fast_bf16 import FastBf16Products
from tests.support.parity import assert_gradients_within_the_bf16_bound
from tests.support.reference import Reference

PIXELS = {"shortest_edge": 4096, "longest_edge": 60000}
SMALLER = (
    "cluster.gpus_per_node=0 parallel.expert=2 rollout.engine=transformers rollout.reward_workers=1 run.dir=run "
    "run.steps=2 algorithm.prompts_per_step=4 algorithm.group_size=4 algorithm.mini_batches=2 train.lr=1e-3 "
    "rollout.max_new_tokens=24 rollout.save=true data.validation=null data.shuffle=false checkpoint.every=0 "
    f"data.min_pixels={PIXELS['shortest_edge']} data.max_pixels={PIXELS['longest_edge']} faults.restarts=0 "
    "rewards=[math,nemo_ext.demo.rewards:arbitrary]"  # a random model solves no problem
)


def first_gradient(reference, groups, is_gspo, banned):
    """The first update written out: the ratio is 1, and the recipe corrects for the sampler token by token."""
    answers = [trajectory for group in groups for trajectory in group.trajectories]
    rewards = torch.tensor([group.rewards for group in groups])
    advantages = (rewards - rewards.mean(1, keepdim=True)) / rewards.std(1, keepdim=True)
    for answer, advantage in zip(answers, advantages.flatten(), strict=True):
        logprobs = reference.logprobs(answer, banned=banned)
        correction = (logprobs.detach() - torch.tensor(answer.sampler_logprobs)).exp().clamp(max=2)
        if is_gspo:
            loss = -advantage * correction.mean() * logprobs.mean() / len(answers)
        else:
            loss = -advantage * (correction * logprobs).sum() / sum(each.target_count for each in answers)
        loss.backward()
    is_trained = lambda name: "visual" not in name or "merger" in name  # noqa: E731
    return {name: gradient for name, gradient in reference.gradients().items() if is_trained(name)}


def assert_prompt_is_the_processors(trajectory, row, folder, recipe):
    processor = transformers.AutoProcessor.from_pretrained(recipe.model.path)
    before, after = recipe.data.prompt_template.replace("{question}", row["problem"]).split("<image>")
    content = [{"type": "text", "text": before}, {"type": "image"}, {"type": "text", "text": after}]
    text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    picture = PIL.Image.open(folder / row["images"][0]).convert("RGBA")
    on_white = PIL.Image.alpha_composite(PIL.Image.new("RGBA", picture.size, "white"), picture).convert("RGB")
    expected = processor(text=[text], images=[on_white], images_kwargs={"size": PIXELS}, return_tensors="pt")
    assert trajectory.token_ids[~trajectory.is_target].tolist() == expected["input_ids"][0].tolist()
    ours = processor.image_processor(trajectory.images[0].image.pixels, do_resize=False, return_tensors="pt")
    assert (ours["pixel_values"] - expected["pixel_values"]).abs().mean() < 1 / 255


@pytest.mark.parametrize("algorithm", ["grpo", "gspo"])
def test_the_first_gradient_on_geometry3k_is_transformers(algorithm, tiny_qwen_dir, real_files, tmp_path):
    name, problems = f"qwen3-vl-30b-a3b-{algorithm}-geo3k", real_files / "geometry3k" / "problems.jsonl"
    overrides = [f"model.path={tiny_qwen_dir}", f"data.train={problems}", *SMALLER.split()]
    variables = {"PYTHONPATH": os.pathsep.join([str(REPOSITORY), str(REPOSITORY / "tests" / "image" / "site")])}
    variables["FIRST_GRADIENT"] = str(tmp_path / "gradient.pt")
    output = nemo_ext("train", name, *overrides, cwd=tmp_path, env=variables)
    assert "bridge provider, transformer_engine layers, TEGroupedMLP, TransformerEngineAttention" in output
    assert "TP2 PP1 EP2" in output
    steps = read_metrics(tmp_path / "run")[1:]
    assert len(steps) == 2 and all(step["train/grad_norm"] > 0 and step["train/logprob_gap"] < 0.02 for step in steps)

    recipe = load_recipe(name, [*overrides, "model.layers=local", "train.optimizer_offload=0"])
    model = Pretrained(tiny_qwen_dir)
    recorded = RecordedGroups(
        str(min((tmp_path / "run" / "rollouts").glob("*.jsonl"))), GroupReader(model, recipe.data, recipe.algorithm)
    )
    groups = [recorded.group(index) for index in range(len(recorded))]
    assert len(groups) == 4 and all(np.ptp(group.rewards) > 0 for group in groups)
    for group, line in zip(groups, problems.read_text().splitlines(), strict=False):
        assert_prompt_is_the_processors(group.trajectories[0], json.loads(line), problems.parent, recipe)

    references = [Reference(model.folder, dtype, replays=True) for dtype in (torch.bfloat16, torch.float32)]
    with FastBf16Products():
        theirs, exact = (first_gradient(each, groups[:2], algorithm == "gspo", model.banned_ids) for each in references)
    assert_gradients_within_the_bf16_bound(torch.load(tmp_path / "gradient.pt"), theirs, exact)
