"""Importing NeMo-RL's recipes."""

import pytest

from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.importers.nemo_rl.importing import import_recipe
from nemo_ext.nemo_rl import rewards
from nemo_ext.run.setup import open_data
from tests.support.batches import noise, write_rows
from tests.support.recipes import NEMO_RL_GEO3K, NEMO_RL_OTHERS
from tests.support.without_ray import quick_nemo_ext


def imported(path, tmp_path):
    result = import_recipe(path)
    (tmp_path / "ours.yaml").write_text(result.as_yaml())
    return load_recipe(str(tmp_path / "ours.yaml")), result


def test_the_geo3k_recipe_keeps_its_mathematics_or_says_otherwise(nemo_rl_configs, tmp_path):
    recipe, result = imported(nemo_rl_configs / f"{NEMO_RL_GEO3K}.yaml", tmp_path)
    algorithm = recipe.algorithm
    assert (algorithm.prompts_per_step, algorithm.group_size, algorithm.mini_batches, algorithm.baseline) == (
        32,
        16,
        1,
        "leave_one_out",
    )
    assert (algorithm.kl_coef, algorithm.importance_sampling, algorithm.importance_cap) == (0, "token", 2)
    assert (recipe.train.lr, recipe.train.weight_decay, recipe.train.warmup_steps, recipe.train.recompute) == (
        1e-6,
        0.1,
        10,
        True,
    )
    assert (recipe.parallel.expert, recipe.rollout.tensor, recipe.cluster.nodes, recipe.model.freeze) == (
        16,
        8,
        2,
        ["router"],
    )
    assert [(each.function.rpartition(":")[2], each.weight) for each in recipe.rewards] == [
        ("math_expr", 0.9),
        ("format", 0.1),
    ]
    assert (
        recipe.data.prompt_template.rstrip().endswith("{question}")
        and recipe.data.validation == "hiyouga/geometry3k@test"
    )
    assert "deviation" in str(result.mathematics) and "fp64" in str(result.mathematics)
    assert "Qwen3.5" in recipe.model.path and not result.needs_attention and recipe.monitor.wandb_project


def test_only_the_enabled_back_ends_optimizer_counts(nemo_rl_configs, tmp_path):
    assert imported(nemo_rl_configs / "vlm_grpo_3B.yaml", tmp_path)[0].train.lr == 5e-7
    assert imported(nemo_rl_configs / "vlm_grpo_3B_megatron.yaml", tmp_path)[0].train.lr == 2e-7
    recipe, result = imported(nemo_rl_configs / "sft_vlm_3B.yaml", tmp_path)
    assert (recipe.algorithm.name, recipe.algorithm.prompts_per_step, recipe.train.betas) == ("sft", 16, (0.9, 0.98))
    assert "chat_template" in str(result.mathematics)


def test_overrides_resolvers_gspo_and_unknown_switches(nemo_rl_configs, tmp_path):
    (tmp_path / "theirs.yaml").write_text(f"""
defaults: [{nemo_rl_configs / "vlm_grpo_3B.yaml"}]
grpo: {{num_prompts_per_step: "${{mul:4, 12}}", overlong_filtering: true, batch_multiplier: 3}}
policy: {{generation: {{vllm_cfg: {{precision: fp8}}}}}}
loss_fn: {{_override_: true, sequence_level_importance_ratios: true, token_level_loss: false,
  ratio_clip_min: 5e-4, new_trick: 0.5,
  use_importance_sampling_correction: true, truncated_importance_sampling_ratio: 5}}
""")
    recipe, result = imported(tmp_path / "theirs.yaml", tmp_path)
    algorithm = recipe.algorithm
    assert (algorithm.ratio, algorithm.loss_mean, algorithm.clip_low, algorithm.kl_coef, algorithm.mini_batches) == (
        "sequence",
        "sequence",
        5e-4,
        0,
        6,
    )
    assert (algorithm.prompts_per_step, algorithm.importance_sampling, algorithm.importance_cap) == (48, "sequence", 5)
    assert all(key in str(result.mathematics) for key in ("new_trick", "overlong_filtering", "batch_multiplier", "fp8"))


def test_a_missing_parent_is_named(tmp_path):
    (tmp_path / "theirs.yaml").write_text("defaults: gone.yaml")
    with pytest.raises(UserError, match=r"gone\.yaml does not exist.*theirs\.yaml"):
        import_recipe(tmp_path / "theirs.yaml")


def test_its_rewards_score_as_its_own_do():
    assert [
        rewards.format(text)
        for text in ("<think></think>", "x<answer>1</answer>y", "<think>a</think><answer></answer>")
    ] == [0.25, 0.75, 1]
    assert (
        rewards.exact_alnum("<answer>Yes!</answer>", "<answer> yes </answer>") == 1 > rewards.exact_alnum("yes", "yes")
    )
    assert rewards.math_expr("<answer>1/2</answer>", "0.5") == 1 and rewards.geo3k("\\boxed{2}", "2") == 0.9
    assert rewards.exact_alnum("<answer>No</answer>", "yes") == rewards.math_expr("<answer>1/3</answer>", "0.5") == 0
    assert rewards.geo3k("<think>a</think> \\boxed{3}", "2") == 0.1
    assert rewards.bbox_giou("<answer>[0, 0, 0.1, 0.1]</answer>", "[0.2, 0, 0.3, 0.1]", 0.5) == pytest.approx(-1 / 3)


@pytest.mark.parametrize("name", [NEMO_RL_GEO3K, *NEMO_RL_OTHERS])
def test_each_recipe_imports(name, nemo_rl_configs, tmp_path):
    assert imported(nemo_rl_configs / f"{name}.yaml", tmp_path)[0].run.epochs == 1


def test_lora_is_carried_over(nemo_rl_configs, tmp_path):
    change = "policy: {dtensor_cfg: {lora_cfg: {enabled: true, alpha: 48, dropout: 0.1}}}"
    (tmp_path / "lora.yaml").write_text(f"defaults: {nemo_rl_configs / 'sft.yaml'}\n{change}\n")
    recipe, result = imported(tmp_path / "lora.yaml", tmp_path)
    assert (recipe.model.lora.rank, recipe.model.lora.alpha) == (8, 48)
    assert any("lora_cfg.dropout" in line for line in result.mathematics)


@pytest.mark.parametrize("name", ["vlm_grpo_3B", "vlm_grpo_3B_megatron", "sft_vlm_3B"])
def test_a_recipe_that_needs_no_attention_fits(name, nemo_rl_configs, tmp_path):
    output = quick_nemo_ext("import", nemo_rl_configs / f"{name}.yaml", "--out", "ours.yaml", cwd=tmp_path)
    assert "Needs your attention" not in output and "train.recompute=true was added" in output
    assert make_plan(load_recipe(str(tmp_path / "ours.yaml"))).estimate.fits


def test_the_prompt_is_nemo_rls_with_the_image_first(nemo_rl_configs, model, tmp_path):
    recipe, _ = imported(nemo_rl_configs / "vlm_grpo_3B.yaml", tmp_path)
    noise(32, 32).save(tmp_path / "a.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": "Find <image>x.", "images": ["a.png"]}])
    text = (nemo_rl_configs.parent / "prompts/clevr_cogent_cot.txt").read_text().format("Find x.")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}
    ours = open_data(str(rows), recipe, model).encode(0).tokens.token_ids
    assert model.chat.tokenizer.decode(ours) == model.chat.tokenizer.render([turn], open_turn=True)


def test_wandb_and_the_kl_cap_are_carried_over_and_the_kl_gradient_is_stated(nemo_rl_configs, tmp_path):
    change = "logger: {wandb_enabled: true, wandb: {project: p, name: n}}\nloss_fn: {kl_output_clamp_value: null}"
    (tmp_path / "theirs.yaml").write_text(f"defaults: {nemo_rl_configs / 'vlm_grpo_3B.yaml'}\n{change}\n")
    recipe, result = imported(tmp_path / "theirs.yaml", tmp_path)
    assert (recipe.monitor.wandb_project, recipe.monitor.wandb_name, recipe.algorithm.kl_cap) == ("p", "n", None)
    assert "not the same gradient" in str(result.mathematics)


def test_its_box_parser_reads_any_float_and_exactly_four():
    scores = [
        rewards.bbox_giou(f"<answer>{box}</answer>", "[0.1, 0.1, 0.5, 0.5]")
        for box in ("[.1,.1,.5,.5]", "0,.1,.1,.5,.5", ".1,.1,.5,.5,0")
    ]
    assert scores == pytest.approx([1, 0, 0])
