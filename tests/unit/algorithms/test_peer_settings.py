"""The settings that imported recipes use, against values worked out by hand."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pydantic import ValidationError

from nemo_ext.algorithms.advantages import group_advantages
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.algorithms.distillation import top_k_kl
from nemo_ext.algorithms.losses import with_importance_weights, with_penalties
from nemo_ext.algorithms.schedule import learning_rate
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.config.teacher import Teacher
from nemo_ext.config.train import Train
from nemo_ext.core.trajectory import Completion, Trajectory, TrajectoryGroup


def answer(tokens, truncated=False):
    prompt = Trajectory(np.array([1, 2]), np.zeros(2, bool), ())
    whole = prompt.extended(Completion(np.full(tokens, 3), np.zeros(tokens, np.float32), truncated, 0))
    return replace(whole, truncated=truncated)


def test_the_others_deviation_leaves_a_lone_success_at_one():
    settings = AlgorithmSettings(baseline="leave_one_out", normalize_advantages="leave_one_out")
    assert group_advantages([1] + [0] * 15, settings) == pytest.approx([1] + [-(15**-0.5)] * 15, rel=1e-5)
    assert group_advantages([0.9] + [0.1] * 7, settings)[0] == pytest.approx(0.8)  # no rounding error is divided by
    assert group_advantages([1, 0], settings) == pytest.approx([1, -1])


def test_a_cut_off_answer_loses_its_reward_or_is_left_out():
    def items(answers, **settings):
        algorithm = algorithm_for(AlgorithmSettings(normalize_advantages=False, **settings), 8)
        (batch,) = algorithm.annotate([TrajectoryGroup("", answers, [1.0, 1.0, 0.0])])
        return np.array([[item.columns[name][0] for name in ("advantages", "loss_weights")] for item in batch])

    answers = [answer(8, truncated=True), answer(3), answer(1)]
    assert items(answers, truncated_reward_scale=0)[:, 0] == pytest.approx([-1 / 3, 2 / 3, -1 / 3])
    assert np.allclose(items(answers, skip_truncated=True), [[1 / 3, 1 / 4], [-2 / 3, 1 / 4]])
    assert items(answers, skip_truncated=True, loss_mean="sequence")[:, 1] == pytest.approx([1 / 6, 1 / 2])
    assert items([answers[0]] * 3, skip_truncated=True, kl_coef=0.1)[:, 1].tolist() == [0]


@pytest.mark.parametrize(
    ("outside", "cap", "expected"),
    [
        ("clamp", 2, [0.5, 2, 1.5, 2]),
        ("clamp", None, [0.5, 4, 1.5, 6]),
        ("zero", 2, [0, 0, 1.5, 0]),
        ("zero_answer", 2, [0.25, 4, 0, 0]),
    ],
)
def test_importance_weights_outside_their_limits(outside, cap, expected):
    limits = {"importance_floor": 0.5, "importance_cap": cap, "importance_outside": outside}
    settings, old = AlgorithmSettings(importance_sampling="token", **limits), torch.full((4,), -2.0)
    sampled = old - torch.tensor([0.25, 4, 1.5, 6]).log()
    targets = {"sampler_logprobs": sampled, "answer_index": torch.tensor([0, 0, 1, 1])}
    assert with_importance_weights(torch.ones(4), old, old, targets, settings)[0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("estimator", ["k1", "k3"])
@pytest.mark.parametrize("ratio", ["policy", "sampler"])
def test_with_a_ratio_the_kl_penalty_has_the_true_divergences_gradient(estimator, ratio):
    logits = torch.tensor([0.3, -1.0, 0.8], requires_grad=True)
    reference, policy = torch.tensor([0.2, 0.5, 0.3]).log(), logits.log_softmax(0)
    sampler = policy.detach() if ratio == "policy" else torch.tensor([0.5, 0.25, 0.25]).log()
    settings = AlgorithmSettings(kl_coef=1, kl_estimator=estimator, kl_ratio=ratio)
    targets = {"reference_logprobs": reference, "sampler_logprobs": sampler}
    estimate = sampler.exp() @ with_penalties(torch.zeros(3), policy, policy, targets, settings)[0]
    divergence = policy.exp() @ (policy - reference)
    assert torch.allclose(estimate, divergence)
    gradients = [torch.autograd.grad(each, logits, retain_graph=True)[0] for each in (estimate, divergence)]
    assert torch.allclose(*gradients, atol=1e-6)


def test_k2_is_half_the_squared_log_ratio():
    settings, logprobs = AlgorithmSettings(kl_coef=1, kl_estimator="k2"), torch.tensor([-4.0])
    assert with_penalties(0, logprobs, logprobs, {"reference_logprobs": logprobs + 3}, settings)[0] == 4.5


def test_the_teachers_term_in_either_direction_over_its_top_tokens_alone():
    top, policy = torch.tensor([[0.6, 0.2]]).log(), torch.tensor([[0.1, 0.1, 0.8]]).log()
    targets = {"teacher_top_logprobs": top, "top_logprobs": policy}
    forward, reverse = 0.75 * math.log(1.5) + 0.25 * math.log(0.5), 0.5 * math.log(0.5 / 0.75) + 0.5 * math.log(2)
    mixed = top_k_kl(targets, Teacher(tail="dropped", reverse_share=0.25))
    assert mixed.item() == pytest.approx(0.75 * forward + 0.25 * reverse, rel=1e-5)
    merged = 0.1 * math.log(1 / 6) + 0.1 * math.log(1 / 2) + 0.8 * math.log(4)
    assert top_k_kl(targets, Teacher(reverse_share=1)).item() == pytest.approx(merged, rel=1e-5)


def test_a_warm_up_with_a_start_is_torchs_linear_schedule():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=3)
    for step in range(1, 7):
        ours = learning_rate(step, 6, Train(lr=2, warmup_steps=3, warmup_start=0.1))
        assert ours == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    "settings",
    [{"importance_floor": 0.5}, {"name": "spo", "truncated_reward_scale": 0}, {"name": "sft", "skip_truncated": True}],
)
def test_a_key_that_would_do_nothing_is_refused(settings):
    with pytest.raises(ValidationError, match=list(settings)[-1]):
        AlgorithmSettings(**settings)
