"""Each algorithm's loss and gradient on real ranks, against its formula written out in float64 on transformers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.trainer.trainer import Trainer
from tests.support.batches import mixed_groups
from tests.support.models import recipe_for
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import Reference, relative_errors

LIMIT = 8  # tiny-grpo's rollout.max_new_tokens


def ppo(ratio, advantage, low, high):
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - low, 1 + high) * advantage)


def dual(new, old, advantage, entropy):
    loss = ppo((new - old).exp(), advantage, 0.2, 0.2)
    return loss.clamp(max=-1.3 * advantage) if advantage < 0 else loss


def gspo_token(new, old, advantage, entropy):
    return ppo((new - old).mean().exp().detach() * new.exp() / new.exp().detach(), advantage, 0.1, 0.1)


# Settings; one answer's per-token loss; how the tokens are averaged.
CASES = {
    "grpo": ({}, lambda new, old, advantage, _: ppo((new - old).exp(), advantage, 0.2, 0.2), "token"),
    "dapo": ({"name": "dapo"}, lambda new, old, advantage, _: ppo((new - old).exp(), advantage, 0.2, 0.28), "token"),
    "dr_grpo": (
        {"name": "dr_grpo"},
        lambda new, old, advantage, _: ppo((new - old).exp(), advantage, 0.2, 0.2),
        "limit",
    ),
    "gspo": (
        {"name": "gspo", "clip_low": 0.1, "clip_high": 0.1},
        lambda new, old, advantage, _: ppo((new - old).mean().exp(), advantage, 0.1, 0.1).expand_as(new),
        "answer",
    ),
    "gspo_token": ({"name": "gspo_token", "clip_low": 0.1, "clip_high": 0.1}, gspo_token, "answer"),
    "cispo": (
        {"name": "cispo", "clip_high": 0.2},
        lambda new, old, advantage, _: -(new - old).exp().clamp(max=1.2).detach() * advantage * new,
        "token",
    ),
    "dual clip": ({"dual_clip": 1.3}, dual, "token"),
    "entropy": (
        {"entropy_coef": 2.0},
        lambda new, old, advantage, entropy: ppo((new - old).exp(), advantage, 0.2, 0.2) - 2 * entropy,
        "token",
    ),
}


@pytest.fixture(scope="module")
def batch(model):
    """Groups, old log-probs well away from the current ones, and each case's loss and gradient."""
    groups, reference = mixed_groups(model)[1:4], Reference(model.folder)
    random, answers = np.random.default_rng(0), []
    for group in groups:
        for trajectory, reward in zip(group.trajectories, group.rewards, strict=True):
            places = np.flatnonzero(trajectory.is_target)
            allowed = [index for index in range(model.shape.vocab) if index not in model.banned_ids]
            softmax = torch.distributions.Categorical(
                logits=reference.logits(trajectory)[places - 1][:, allowed].double()
            )
            new = softmax.log_prob(torch.tensor([allowed.index(index) for index in trajectory.token_ids[places]]))
            old = new.detach() + torch.tensor(random.normal(0, 0.3, len(new)))
            answers.append(
                (new, old, reward - np.mean(group.rewards), np.std(group.rewards, ddof=1), softmax.entropy())
            )
    expected = {}
    for name, (_, formula, mean) in CASES.items():
        losses = [
            formula(new, old, gain / (1 if name == "dr_grpo" else spread), entropy)
            for new, old, gain, spread, entropy in answers
        ]
        means = {"token": torch.cat(losses).mean(), "limit": torch.cat(losses).sum() / len(losses) / LIMIT}
        loss = means.get(mean, torch.stack([each.mean() for each in losses]).mean())
        reference.model.zero_grad()
        loss.backward(retain_graph=True)
        expected[name] = loss.item(), reference.gradients()
    return groups, [old.numpy() for _, old, *_ in answers], expected


def every_case(trainer, worker, groups, olds):
    outcomes = {}
    for name, (settings, _, _) in CASES.items():
        worker.settings = replace(worker.settings, algorithm=AlgorithmSettings(**settings))
        trainer = Trainer(trainer.ranks, worker.settings, worker.layout, worker.pretrained)
        worker.algorithm = trainer.algorithm
        (items,) = worker.algorithm.annotate(groups)
        for item, old in zip(items, olds, strict=True):
            item.columns["old_logprobs"] = old
        outcomes[name] = trainer.train([items], lr=0), gradients(trainer, worker, items)
    return outcomes


@pytest.mark.parametrize(
    "layout",
    ["train.share_prefix=false", "train.micro_batch_tokens=50 parallel.tensor=2 parallel.expert=2 cluster.cpu_ranks=4"],
)
def test_every_loss_and_gradient_matches_its_formula(layout, model, batch):
    groups, olds, expected = batch
    for name, (metrics, grads) in on_ranks(recipe_for(model.folder, *layout.split()), every_case, groups, olds).items():
        assert 0 < metrics["train/clip_fraction"] < 1, name
        assert metrics["train/loss"] == pytest.approx(expected[name][0], rel=1e-5, abs=1e-6), name
        assert max(relative_errors(grads, expected[name][1]).values()) < 1e-4, name
