"""Both engines against transformers, for each model family."""

import shutil
from contextlib import nullcontext

import pytest

from nemo_ext.inference.transformers_engine import TransformersEngine
from tests.support.batches import answers_to, mixed_prompts, requests_for
from tests.support.families import HYBRIDS, OTHERS
from tests.support.models import engine_settings, recipe_for, roughen, table_weights
from tests.support.reference import Reference, worst_gap
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess


@pytest.mark.parametrize(
    ("other", "engine_name"),
    [(name, "transformers") for name in OTHERS] + [(name, "vllm") for name in OTHERS if name not in HYBRIDS],
    indirect=["other"],
)
def test_an_engine_agrees_with_transformers_before_and_after_a_refit(engine_name, other, tmp_path):
    settings = f"rollout.engine={engine_name} rollout.placement=separate data.max_tokens=400 rollout.max_new_tokens=40"
    recipe, changed = recipe_for(other.folder, *settings.split()), shutil.copytree(other.folder, tmp_path / "changed")
    roughen(changed, seed=2)
    requests = requests_for(other, mixed_prompts(other), answers=2, max_new_tokens=10)
    with (
        VllmProcess(recipe)
        if engine_name == "vllm"
        else nullcontext(TransformersEngine(engine_settings(recipe))) as engine
    ):
        for folder in (other.folder, changed):
            refit(engine, recipe, table_weights(folder))
            assert worst_gap(Reference(folder), answers_to(engine, requests), other.banned_ids) < 1e-4
