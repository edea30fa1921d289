"""Ways in which the trainer could lose learning without a word: routes, turns' weights and rounding."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.records import to_sample
from nemo_ext.demo.model import write_demo_model
from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints.export import export_checkpoint
from tests.support.batches import mixed_groups
from tests.support.models import assert_same_weights, engine_settings, recipe_for, roughen, table_weights, weights_in
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import Reference, relative_errors
from tests.support.refit import refit
from tests.support.without_ray import command_line, quick_nemo_ext, run_program


def reference_column(trainer, worker, groups):
    (items,) = worker.algorithm.annotate(groups)
    trainer.train([items], lr=0)
    return [item.columns["reference_logprobs"] for item in items]


def test_the_kl_reference_chooses_its_own_experts(model):
    reference, groups = Reference(model.folder), mixed_groups(model)[2:4]
    with torch.no_grad():
        expected = [reference.logprobs(each, 1, model.banned_ids) for group in groups for each in group.trajectories]
        for group in groups:  # as if the policy's routers had moved
            moved = [(reference.routes(each) + 1) % model.shape.experts for each in group.trajectories]
            group.trajectories = [
                replace(each, routes=own) for each, own in zip(group.trajectories, moved, strict=True)
            ]
    recipe = recipe_for(model.folder, "algorithm.kl_coef=0.1", "rollout.replay_routes=true", "train.share_prefix=false")
    found = on_ranks(recipe, reference_column, groups)
    assert abs(np.concatenate(found) - torch.cat(expected).numpy()).max() < 1e-4


def weighted_conversation(model, weight):
    turns = [{"role": role, "content": text} for role, text in (("user", "Why?"), ("assistant", "So."))] * 3
    for index, own in ((1, {"weight": weight}), (3, {"loss": False})):
        turns[index] = turns[index] | own
    return model.chat.conversation(to_sample({"messages": turns}, "row", "test"), [])


def sft_gradients(trainer, worker, conversation):
    (items,) = worker.algorithm.annotate([TrajectoryGroup("row", [conversation])])
    return gradients(trainer, worker, items)


def test_a_turns_weight_scales_its_loss(model):
    conversation, reference = weighted_conversation(model, 0.5), Reference(model.folder)
    first, last = reference.logprobs(conversation).chunk(2)
    (-(0.5 * first.sum() + last.sum()) / conversation.target_count).backward()
    found = on_ranks(recipe_for(model.folder, base="tiny-sft"), sft_gradients, conversation)
    assert max(relative_errors(found, reference.gradients()).values()) < 1e-4
    with pytest.raises(UserError, match="weight is not a finite number"):
        weighted_conversation(model, "1e999")


def fp32_tensors_in(folder):
    return {name: tensor for name, tensor in table_weights(folder).items() if tensor.dtype == torch.float32}


HYBRID = "train tiny-grpo model.path=model model.dtype=bfloat16 run.dir=run data.validation=null checkpoint.every=1 "
HYBRID += "train.decay=constant train.warmup_steps=0 algorithm.prompts_per_step=2 algorithm.group_size=2 "
HYBRID += "rewards=[nemo_ext.demo.rewards:arbitrary] checkpoint.keep_last=9"


@pytest.fixture
def hybrid(tmp_path):
    write_demo_model(tmp_path / "model", family="qwen3_5_moe")
    roughen(tmp_path / "model")
    return Pretrained(tmp_path / "model")


def test_qwen35s_fp32_tensors_stay_fp32_through_training_saving_and_both_exports(hybrid, tmp_path):
    quick_nemo_ext(*HYBRID.split(), "run.steps=2", "train.lr=1e-6", cwd=tmp_path)
    start, exported = table_weights(hybrid.folder), fp32_tensors_in(tmp_path / "run/hf")
    assert {name.split("linear_attn.")[1] for name in exported} == {"A_log", "norm.weight"}
    for name, tensor in exported.items():  # rounding to bf16 would move them a thousand times further
        assert 0 < (tensor - start[name]).abs().max() < 5e-6, name

    expected = weights_in(tmp_path / "run/hf")
    export_checkpoint(tmp_path / "run", tmp_path / "again")
    assert_same_weights(weights_in(tmp_path / "again"), expected)
    for later in ("hf", "checkpoints/step-000002"):
        shutil.rmtree(tmp_path / "run" / later)
    assert "step-000001" in quick_nemo_ext(*HYBRID.split(), "run.steps=2", "train.lr=1e-6", cwd=tmp_path)
    assert_same_weights(weights_in(tmp_path / "run/hf"), expected)


def test_a_refit_brings_those_tensors_to_the_engine_unrounded(hybrid):
    recipe, weights = recipe_for(hybrid.folder, "model.dtype=bfloat16"), table_weights(hybrid.folder)
    engine = TransformersEngine(engine_settings(recipe))
    refit(engine, recipe, weights)
    assert hybrid.fp32_tensors
    for name in hybrid.fp32_tensors:
        assert torch.equal(engine._model.get_parameter(hybrid.family.name_in_memory(name)), weights[name])


def with_every_tensor_in_bf16(*arguments):
    """Runs the command as the release at c6a73b4 did, which kept no tensor in fp32."""
    from nemo_ext.trainer import megatron_rank

    def build_stage(*args, real=megatron_rank.build_stage):
        stage = real(*args)
        for parameter in stage.parameters():
            parameter.data = parameter.data.bfloat16()
        return stage

    megatron_rank.build_stage, Pretrained.fp32_tensors = build_stage, frozenset()
    command_line(*arguments)


def test_a_checkpoint_that_holds_those_tensors_in_bf16_exports_and_resumes(hybrid, tmp_path):
    run_program(with_every_tensor_in_bf16, *HYBRID.split(), "run.steps=1", cwd=tmp_path)
    stored = table_weights(tmp_path / "run/hf")
    assert not fp32_tensors_in(tmp_path / "run/hf")
    export_checkpoint(tmp_path / "run", tmp_path / "again")
    assert "step-000001" in quick_nemo_ext(*HYBRID.split(), "run.steps=2", "train.lr=0", cwd=tmp_path)
    for folder in (tmp_path / "again", tmp_path / "run/hf"):
        assert_same_weights({name: tensor.bfloat16() for name, tensor in table_weights(folder).items()}, stored)
