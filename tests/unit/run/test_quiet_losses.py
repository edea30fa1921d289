"""Checks against settings and faults that would harm learning without raising an error."""

import json
import shutil

import pytest
import torch

from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe, shipped_recipes
from nemo_ext.core.errors import RunError
from nemo_ext.demo.model import write_demo_model
from nemo_ext.envs.rewards.builtin import answer_format, exact_match
from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.inference.vllm_options import ReplicaNodes, vllm_arguments
from nemo_ext.models.pretrained import Pretrained
from tests.support.batches import answers_to, mixed_prompts, requests_for
from tests.support.models import engine_settings, recipe_for, weights_in
from tests.support.refit import refit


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
    tags = set()
    for name in shipped_recipes():
        recipe = load_recipe(name)
        asked = [each.options["think"] for each in recipe.rewards if each.options.get("think")]
        if "Instruct" in recipe.model.path:
            assert "<think>" not in f"{recipe.data.prompt_template} {recipe.data.system_prompt}" and True not in asked
        for tag in asked:
            assert f"<{'think' if tag is True else tag}>" in recipe.data.prompt_template, name
            tags.add(tag)
    assert tags >= {True, "thinking"}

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


def test_vllm_is_asked_for_logits_in_fp32_beside_the_users_own_overrides(model):
    def overrides(*settings):
        recipe = recipe_for(model.folder, "rollout.engine=vllm", "model.dtype=bfloat16", *settings)
        return vllm_arguments(engine_settings(recipe), model, ReplicaNodes())["hf_overrides"]

    assert overrides("rollout.vllm_options.hf_overrides.mine=1") == {"head_dtype": "float32", "mine": 1}
    assert overrides("rollout.vllm_options.hf_overrides.head_dtype=model") == {"head_dtype": "model"}
