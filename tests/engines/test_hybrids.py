"""Qwen3.5 with vLLM generating."""

import pytest
import torch

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from tests.support.batches import answers_to, mixed_prompts, requests_for
from tests.support.models import recipe_for, roughen, table_weights
from tests.support.reference import Reference
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess


def mean_gap(reference, answers, model):
    with torch.no_grad():
        scores = torch.cat([reference.logprobs(answer, 0.6, model.banned_ids) for answer in answers])
    return scores, float((scores - torch.cat([torch.tensor(each.sampler_logprobs) for each in answers])).abs().mean())


@pytest.mark.parametrize(("family", "ranks"), [("qwen3_5_moe", 1), ("qwen3_5_moe", 2), ("qwen3_5", 1)])
def test_vllm_is_as_near_as_transformers_bf16_before_and_after_a_refit(family, ranks, tmp_path):
    folders = [tmp_path / "first", tmp_path / "second"]
    for seed, folder in enumerate(folders):
        # vLLM's CPU kernel wants an expert's slices in multiples of 32.
        write_demo_model(folder, family=family, text_config={"moe_intermediate_size": 192})
        roughen(folder, seed)
    model = Pretrained(folders[0])
    settings = "rollout.engine=vllm rollout.placement=separate data.max_tokens=400 rollout.max_new_tokens=40"
    recipe = recipe_for(model.folder, *settings.split(), "model.dtype=bfloat16", f"rollout.tensor={ranks}")
    with VllmProcess(recipe) as engine:
        for folder in folders:
            refit(engine, recipe, table_weights(folder))
            answers = answers_to(engine, requests_for(model, mixed_prompts(model), answers=2, max_new_tokens=30))
            exact, gap = mean_gap(Reference(folder), answers, model)
            rounded, _ = mean_gap(Reference(folder, torch.bfloat16), answers, model)
            print(f"vLLM is {gap:.4f} from fp32, and transformers' bf16 {(rounded - exact).abs().mean():.4f}")
            assert gap < 2 * (rounded - exact).abs().mean()
