"""Episodes of several turns on both engines, against the trainer and transformers."""

from contextlib import nullcontext

import numpy as np
import pytest

from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.packing.planner import Planner
from nemo_ext.trainer.micro_batch import Distribution
from tests.support.batches import noise
from tests.support.episodes import play
from tests.support.models import engine_settings, recipe_for, weights_in
from tests.support.ranks import on_ranks
from tests.support.reference import Reference, worst_gap
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess


def trainer_logprobs(trainer, worker, trajectories, groups, banned):
    return trainer.logprobs(trajectories, Distribution(0.6, banned), groups)


@pytest.mark.parametrize("engine_name", ["transformers", "vllm"])
@pytest.mark.parametrize("prompt_tokens", [100, 16_000])
def test_three_turns_with_images_agree_with_the_trainer_and_transformers(engine_name, prompt_tokens, model, tmp_path):
    overrides = ["tools.environment=tests.support.environments:AlwaysLooking", "tools.max_turns=3"]
    overrides += [f"data.max_tokens={prompt_tokens + 100}", "rollout.max_new_tokens=600", "rollout.placement=separate"]
    overrides += ["parallel.tensor=2", "parallel.pipeline=2", "parallel.expert=2", "train.micro_batch_tokens=20000"]
    recipe = recipe_for(model.folder, *overrides, f"rollout.engine={engine_name}")
    # With few tokens to choose from, a random model ends its turns, and answers often begin alike.
    banned = tuple(set(range(model.shape.vocab)) - {model.chat.end_of_turn_id, 50, 51, 52})
    pictures = [noise(192, 128), noise(96, 160)][: 2 if prompt_tokens < 1000 else 1]
    text = "".join(np.random.default_rng(0).choice(list("0123456789"), prompt_tokens))
    with (
        VllmProcess(recipe)
        if engine_name == "vllm"
        else nullcontext(TransformersEngine(engine_settings(recipe))) as engine
    ):
        refit(engine, recipe, weights_in(model.folder))
        groups = play(recipe, model, engine, pictures, tmp_path, answers=8, banned=banned, text=text)
    trajectories = [episode.trajectory() for group in groups for episode in group]
    assert all(len(each.runs()) == 6 and len(each.images) == 3 and len(each) > prompt_tokens for each in trajectories)
    assert len({each.token_ids.tobytes() for each in trajectories}) > len(trajectories) / 2

    numbers = [index // 8 for index in range(len(trajectories))]
    ((pack,),) = Planner(model.family.positions, 20000).plan(trajectories, numbers)
    prefixes = {
        hash((each.token_ids[prompt_tokens:stop].tobytes(), *(s.image.key for s in each.images if s.start < stop)))
        for each in trajectories
        for stop in range(prompt_tokens + 1, len(each))
    }
    assert len(pack.token_ids) <= len(prefixes) + prompt_tokens * len(groups)  # no history stands twice

    scored = on_ranks(recipe, trainer_logprobs, trajectories, numbers, banned)
    gaps = [abs(values - each.sampler_logprobs).max() for values, each in zip(scored, trajectories, strict=True)]
    whole = worst_gap(Reference(model.folder), trajectories, banned)
    print(f"sampler against trainer {max(gaps):.1e}, against transformers {whole:.1e}")
    assert max(gaps) < 1e-4 and whole < 1e-4
