"""Weights that change while real engines are in mid-answer, against unmodified transformers."""

import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

from nemo_ext.core.errors import RunError
from nemo_ext.inference.transformers_engine import TransformersEngine
from tests.support.batches import Sampled, mixed_prompts, requests_for
from tests.support.models import engine_settings, recipe_for, roughen, weights_in
from tests.support.reference import Reference
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess

SETTINGS = "rollout.placement=separate data.max_tokens=400 rollout.max_new_tokens=40"
TOKENS = 9


@pytest.mark.parametrize(
    ("name", "routes"),
    [("transformers", True), ("vllm", False), ("vllm", True)],
)
def test_every_span_agrees_with_transformers_for_its_own_version(name, routes, model, tmp_path):
    folders = [model.folder, *(shutil.copytree(model.folder, tmp_path / str(seed)) for seed in (2, 3))]
    for seed in (2, 3):
        roughen(tmp_path / str(seed), seed)
    prompts = [prompt for prompt in mixed_prompts(model) if len(prompt) < 70][:4]
    requests = requests_for(model, [*prompts, prompts[0]], answers=2)
    sampling = replace(requests[0].sampling, max_new_tokens=TOKENS, stop_ids=())
    requests = [replace(request, sampling=sampling) for request in requests]
    early, late = requests[:-2], requests[-2:]  # the late ones have a prompt that the old weights have seen

    recipe = recipe_for(model.folder, *SETTINGS.split(), f"rollout.engine={name}", f"rollout.replay_routes={routes}")
    sampled, sent_routes = Sampled(requests), 0
    with VllmProcess(recipe) if name == "vllm" else nullcontext(TransformersEngine(engine_settings(recipe))) as engine:
        for version, folder in enumerate(folders):
            refit(engine, recipe, weights_in(folder), version)
            for new in ([early, [], late][version], [], []):
                sampled.add(engine.advance(new, 0))  # one iteration
            if version == 1:
                with pytest.raises(RunError, match="while it was decoding"):
                    engine.commit(9)
            if version < 2:
                sampled.add(progress := engine.pause())
                sent_routes += sum(len(output.completion.routes) for output in progress.outputs) if routes else 0
        answers = sampled.finish(engine)

    references = [Reference(folder) for folder in folders]
    for answer in answers:
        versions = answer.columns["weight_versions"]
        assert len(versions) == TOKENS and set(versions) == ({2} if answer in answers[-2:] else {0, 1, 2})
        for version, reference in enumerate(references):
            gaps = abs(reference.logprobs(answer, 0.6, model.banned_ids).detach().numpy() - answer.sampler_logprobs)
            assert gaps[versions == version].max(initial=0) < 1e-4 < gaps[versions != version].max(initial=1)
        if routes:  # a place has the routes of the weights that sampled the token after it, or the first token
            by_place = np.concatenate([np.full(len(answer) - TOKENS - 1, versions[0]), versions])
            expected = np.stack([reference.routes(answer) for reference in references])
            assert np.array_equal(np.sort(answer.routes), np.sort(expected[by_place, np.arange(len(by_place))]))
    if routes:  # each place's came once, and a prompt's once for its group
        before_the_last = sum(np.count_nonzero(answer.columns["weight_versions"] < 2) - 1 for answer in answers[:-2])
        assert sent_routes == sum(map(len, prompts)) + before_the_last
