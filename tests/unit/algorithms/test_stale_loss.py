"""The loss on stale answers: its trust region and its bounded weights, against gradients worked out by hand."""

import math

import pytest
import torch

from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.config.loading import load_recipe, shipped_recipes

STALE = "rollout.max_staleness=4"
# Answers of one token, each as its probability for the sampler, its probability now, and its advantage.
TOKENS = {
    "unmoved": (0.5, 0.5, 1.0),
    "a little up": (0.4, 0.55, 1.0),
    "far up, and pushed up": (0.3, 0.55, 1.0),
    "far down, and pushed down": (0.8, 0.55, -1.0),
    "far down, and pushed back": (0.8, 0.4, 1.0),
    "once rare, and pushed back": (math.exp(-9), math.exp(-1), -1.0),
}


def gradients(*overrides, tokens=TOKENS, answers=None):
    """Returns the gradient of the loss with respect to each token's log-prob, and the loss's metrics."""
    recipe = load_recipe("tiny-grpo", list(overrides))
    sampled, now, advantages = torch.tensor(list(tokens.values()), dtype=torch.float64).T
    logprobs = now.log().requires_grad_()
    targets = {"advantages": advantages, "sampler_logprobs": sampled.log(), "loss_weights": torch.ones(len(now))}
    targets["answer_index"] = torch.tensor(answers or range(len(now)))
    targets["reference_logprobs"] = now.log()  # so that a KL penalty has no gradient
    if recipe.algorithm.old_logprobs == "sampler":
        targets["old_logprobs"] = sampled.log()
    algorithm = algorithm_for(recipe.algorithm, 8, recipe.teacher)
    loss, metrics = algorithm.loss(logprobs, torch.zeros_like(now), targets)
    (gradient,) = torch.autograd.grad(loss, logprobs)
    return gradient.tolist(), metrics


@pytest.mark.parametrize(
    "algorithm",
    ["", "algorithm.name=gspo", "algorithm.name=cispo", "algorithm.name=spo", "algorithm.loss=nemo_ext.examples:sapo"],
)
@pytest.mark.parametrize("ahead", [STALE, "rollout.overlap=true rollout.placement=separate"])
def test_every_loss_gets_the_same_region_and_the_same_bound(algorithm, ahead):
    if "spo" in algorithm.split("=") and "overlap" in ahead:
        ahead = "rollout.max_staleness=1"
    found, metrics = gradients(*ahead.split(), *algorithm.split())
    assert found == pytest.approx([-1, -0.55 / 0.4, 0, 0, -0.5, 2])
    assert metrics["outside_trust_region"].tolist() == [0, 0, 1, 1, 0, 0]


def test_the_region_can_be_widened_or_turned_off_and_a_synchronous_run_has_none():
    unmasked = [-1, -0.55 / 0.4, -0.55 / 0.3, 0.55 / 0.8, -0.5, 2]
    assert gradients(STALE, "algorithm.trust_region=null")[0] == pytest.approx(unmasked)
    assert gradients(STALE, "algorithm.trust_region=0.3")[0] == pytest.approx(unmasked)
    assert gradients()[0] == pytest.approx([-1, -1, -1, 1, -1, 1])


def test_dppo_masks_by_probability_and_truncates_its_weight_at_five():
    assert gradients("algorithm.name=dppo")[0] == pytest.approx([-1, -0.55 / 0.4, 0, 0, -0.5, 5])


def test_a_ratio_to_the_sampler_is_capped_where_the_advantage_is_negative():
    settings = (STALE, "algorithm.old_logprobs=sampler")
    assert gradients(*settings)[0][-1] == 0
    assert gradients(*settings, "algorithm.dual_clip=null")[0][-1] == pytest.approx(math.exp(8))


def test_with_one_ratio_for_the_answer_a_token_outside_the_region_still_gets_no_gradient():
    tokens = {name: TOKENS[name] for name in ("unmoved", "far up, and pushed up")}
    inside, outside = gradients(STALE, "algorithm.name=gspo", tokens=tokens, answers=[0, 0])[0]
    assert outside == 0 and inside == pytest.approx(-(1 + 0.55 / 0.3) / 2)


def test_a_loss_without_advantages_is_held_on_both_sides(tmp_path):
    (tmp_path / "mine.py").write_text("def likelihood(logprobs): return -logprobs")
    found, _ = gradients(STALE, f"algorithm.loss={tmp_path / 'mine.py'}:likelihood")
    assert found == pytest.approx([-1, -0.55 / 0.4, 0, 0, 0, 0])


@pytest.mark.parametrize(("column", "old"), [("sampler_logprobs", "trainer"), ("old_logprobs", "sampler")])
def test_a_users_own_ratio_to_the_sampler_is_bounded_too(column, old, tmp_path):
    source = f"def ratio(logprobs, {column}, advantages): return -(logprobs - {column}).exp() * advantages"
    (tmp_path / f"by_{column}.py").write_text(source)
    settings = (STALE, f"algorithm.loss={tmp_path}/by_{column}.py:ratio", f"algorithm.old_logprobs={old}")
    assert gradients(*settings)[0] == pytest.approx([-1, -0.55 / 0.4, 0, 0, -0.5, 3])
    assert gradients(*settings, "algorithm.dual_clip=null")[0][-1] == pytest.approx(math.exp(8))


def test_every_shipped_recipe_that_samples_has_a_trust_region_and_importance_weights_once_it_runs_ahead():
    names = [name for name in shipped_recipes() if load_recipe(name).engine]
    assert {"tiny-grpo", "qwen3-vl-30b-a3b-grpo-geo3k"} <= set(names)
    for name in names:
        algorithm = load_recipe(name, ["rollout.max_staleness=2"]).algorithm
        assert (algorithm.trust_region, algorithm.importance_sampling) == (0.2, "token"), name
