"""Ways in which a run could lose learning without a word, though each of its steps is exact."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe, shipped_recipes
from nemo_ext.core.errors import RunError, UserError
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.records import to_sample
from nemo_ext.demo.model import write_demo_model
from nemo_ext.envs.rewards.builtin import answer_format, exact_match
from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.inference.vllm_options import ReplicaNodes, vllm_arguments
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints.export import export_checkpoint
from tests.support.batches import answers_to, mixed_groups, mixed_prompts, requests_for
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


def test_an_engine_with_a_nan_in_its_weights_stops_the_run_at_once(model):
    recipe, weights = recipe_for(model.folder), weights_in(model.folder)
    weights["model.language_model.norm.weight"][0] = torch.nan
    engine = TransformersEngine(engine_settings(recipe))
    refit(engine, recipe, weights, version=3)
    with pytest.raises(RunError, match="not finite, with the weights of step 3"):
        answers_to(engine, requests_for(model, mixed_prompts(model)[2:3]))


def test_without_a_generation_config_answers_still_stop_at_the_end_of_text(tmp_path):
    write_demo_model(tmp_path, family="qwen3_5")
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config["text_config"]["eos_token_id"] = [77]
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = Pretrained(tmp_path)
    controls = model.chat.tokenizer.special_token_ids
    assert set(model.stop_ids) == {controls["<|im_end|>"], controls["<|endoftext|>"], 77}


def test_no_shipped_recipe_asks_an_instruct_model_for_think_and_the_plan_warns_of_one_that_does():
    for name in shipped_recipes():
        recipe = load_recipe(name)
        asked = [each.options["think"] for each in recipe.rewards if each.options.get("think")]
        if "Instruct" in recipe.model.path:
            assert "<think>" not in f"{recipe.data.prompt_template} {recipe.data.system_prompt}" and True not in asked
        for tag in asked:
            assert f"<{'think' if tag is True else tag}>" in recipe.data.prompt_template, name

    def warns(*arguments):
        return any("<thinking> instead" in note for note in make_plan(load_recipe(*arguments)).notes)

    name = "qwen3-vl-30b-a3b-grpo-geo3k"
    assert warns(name, ["data.system_prompt=Use <think> tags."]) and not warns(name)
    assert not warns("qwen3.5-35b-a3b-grpo-geo3k")


def test_a_real_instruct_template_gets_that_warning_and_a_thinking_one_does_not(qwen_dir, real_files, tmp_path):
    thinking = shutil.copytree(qwen_dir, tmp_path / "thinking")
    for template in thinking.glob("chat_template*"):
        template.unlink()
    shutil.copy(next(real_files.rglob("chat_template_thinking.jinja")), thinking / "chat_template.jinja")
    unused = [Pretrained(folder).chat.tokenizer.has_unused_token("<think>") for folder in (qwen_dir, thinking)]
    assert unused == [True, False]


def test_thinking_tags_are_rewarded_and_read_as_think_tags_are():
    good = "<thinking>Is it <b>3</b>? No.</thinking>\n<answer>4</answer>"
    assert (answer_format(good, "thinking"), answer_format(good, True), exact_match(good, "4")) == (1, 0, 1)
    assert answer_format("<answer>4</answer>", "thinking") == exact_match("<thinking><answer>4</answer>", "4") == 0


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


def test_vllm_is_asked_for_logits_in_fp32_beside_the_users_own_overrides(model):
    def overrides(*settings):
        recipe = recipe_for(model.folder, "rollout.engine=vllm", "model.dtype=bfloat16", *settings)
        return vllm_arguments(engine_settings(recipe), model, ReplicaNodes())["hf_overrides"]

    assert overrides("rollout.vllm_options.hf_overrides.mine=1") == {"head_dtype": "float32", "mine": 1}
    assert overrides("rollout.vllm_options.hf_overrides.head_dtype=model") == {"head_dtype": "model"}
