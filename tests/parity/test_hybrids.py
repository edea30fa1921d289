"""Qwen3.5's recurrent layers in the trainer."""

from functools import partial

import pytest
import torch

from tests.support.batches import mixed_groups
from tests.support.families import train_around_a_checkpoint
from tests.support.models import recipe_for
from tests.support.parity import assert_within_the_bf16_bound, measure
from tests.support.ranks import on_ranks
from tests.support.reference import Reference, relative_errors


def spoil_the_states(how):
    from nemo_ext.models.kernels import delta_rule

    chunked = delta_rule.chunked

    def spoilt(tokens, runs, states):
        return chunked(tokens, runs, None if states is None or how == "dropped" else states.detach())

    delta_rule.chunked = spoilt


@pytest.mark.parametrize("how", ["dropped", "detached"])
def test_a_state_that_is_lost_at_a_fork_would_fail_the_parity_test(how, hybrid):
    groups, recipe = mixed_groups(hybrid), recipe_for(hybrid.folder, "train.micro_batch_tokens=300")
    logprobs, gradients = Reference(hybrid.folder).grpo(groups, 1, hybrid.banned_ids)
    shared, plain = on_ranks(recipe, measure, groups, prepare=partial(spoil_the_states, how))
    assert max(relative_errors(plain[1], gradients).values()) < 1e-4
    assert max(relative_errors(shared[1], gradients).values()) > 1e-2
    assert ((shared[0] - logprobs).abs().max() > 1e-2) == (how == "dropped")


def test_bf16_errs_at_most_twice_as_much_as_transformers_does(hybrid):
    groups = mixed_groups(hybrid, longer_by=40)
    theirs, exact = (
        Reference(hybrid.folder, dtype).grpo(groups, 1, hybrid.banned_ids) for dtype in (torch.bfloat16, torch.float32)
    )
    recipe = recipe_for(hybrid.folder, "model.dtype=bfloat16", "train.micro_batch_tokens=600")
    for ours in on_ranks(recipe, measure, groups):
        assert_within_the_bf16_bound(ours, theirs, exact)


def test_a_checkpoint_resumes_in_another_layout(hybrid, tmp_path):
    split = "parallel.tensor=2 parallel.context=2 parallel.expert=2 train.overlap_grad_reduce=true "
    split += "train.overlap_param_gather=true"
    recipes = [recipe_for(hybrid.folder, "train.eps=1e-4", *layout.split()) for layout in (split, "")]
    norm, weights = on_ranks(recipes[0], train_around_a_checkpoint, mixed_groups(hybrid), tmp_path, True)
    resumed = on_ranks(recipes[1], train_around_a_checkpoint, mixed_groups(hybrid), tmp_path, False)
    assert resumed[0] == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(resumed[1], weights, atol=1e-5, rtol=0)
