"""A user's own loss against the built-in one, on real ranks."""

from dataclasses import replace

import numpy as np
import pytest

from nemo_ext.algorithms.choice import algorithm_for
from tests.support import own_algorithms
from tests.support.batches import mixed_groups
from tests.support.models import recipe_for
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import relative_errors

FILE = own_algorithms.__file__


def built_in_and_own(trainer, worker, groups):
    """The old log-probs are such that some tokens and answers are clipped, and others not."""
    outcomes, random = {}, np.random.default_rng(0)
    trajectories = [each for group in groups for each in group.trajectories]
    now = trainer.logprobs(trajectories, trainer.distribution)
    old = {each: own + random.normal(0, 0.3, len(own)) for each, own in zip(trajectories, now, strict=True)}
    for name in ("grpo", "gspo"):
        built_in = worker.settings.algorithm.model_validate({"name": name, "clip_low": 0.2, "clip_high": 0.2})
        functions = {"loss": f"{FILE}:{name}", "advantage": f"{FILE}:standardised"}
        own = built_in.model_copy(update=functions | {"loss_options": {"low": 0.2, "high": 0.2}})
        for settings in (built_in, own):
            worker.algorithm = algorithm_for(settings, 8)
            (items,) = worker.algorithm.annotate([replace(group) for group in groups])
            for item in items:
                item.columns["old_logprobs"] = old[item.trajectory]
            outcomes[name, bool(settings.loss)] = gradients(trainer, worker, items)
    return outcomes


@pytest.fixture(scope="module")
def on_one_rank(model):
    return on_ranks(recipe_for(model.folder), built_in_and_own, mixed_groups(model))


@pytest.mark.parametrize(
    "layout", ["", "parallel.tensor=2 parallel.pipeline=2 parallel.expert=2", "parallel.context=2"]
)
def test_grpo_and_gspo_from_a_file_give_the_built_in_gradients(layout, model, on_one_rank):
    recipe = recipe_for(model.folder, "train.micro_batch_tokens=170", *layout.split())
    outcomes = on_ranks(recipe, built_in_and_own, mixed_groups(model)) if layout else on_one_rank
    for name in ("grpo", "gspo"):
        errors = [
            max(relative_errors(outcomes[name, True], each[name, False]).values()) for each in (outcomes, on_one_rank)
        ]
        print(name, errors)
        assert max(errors) < 1e-5
    assert max(relative_errors(outcomes["grpo", True], outcomes["gspo", True]).values()) > 0.1
