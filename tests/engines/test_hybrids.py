"""Qwen3.5 with vLLM generating."""

import pytest
import torch

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import answers_to, mixed_prompts, requests_for
from tests.support.command import nemo_ext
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


def test_a_run_with_vllm_replays_its_routes_and_its_export_is_served(hybrid, tmp_path):
    settings = (
        f"model.path={hybrid.folder} model.dtype=bfloat16 rollout.engine=vllm rollout.placement=separate "
        "rollout.replay_routes=true run.dir=run run.steps=2 algorithm.prompts_per_step=2 algorithm.group_size=3 "
        "data.validation=null data.max_tokens=64 train.lr=1e-2 train.warmup_steps=0 faults.restarts=0 "
        "faults.engine_restarts=0 rewards=[nemo_ext.demo.rewards:arbitrary]"
    )
    nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path)
    gaps = [step["train/logprob_gap"] for step in read_metrics(tmp_path / "run")[1:]]
    print(gaps)
    assert max(gaps) < 0.02

    program = (
        "import vllm; llm = vllm.LLM('run/hf', enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=2**28, "
        "limit_mm_per_prompt={'image': 0, 'video': 0}); "
        "options = vllm.SamplingParams(temperature=0, max_tokens=1, logprobs=0); "
        "(answer,) = llm.generate({'prompt_token_ids': list(range(30, 60))}, options)[0].outputs; "
        "print('ANSWER', answer.token_ids[0], answer.cumulative_logprob)"
    )
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}
    output = nemo_ext(cwd=tmp_path, env=variables | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}, python=["-c", program])
    token, logprob = output.partition("ANSWER")[2].split()[:2]
    logits = Reference(tmp_path / "run/hf").model(input_ids=torch.arange(30, 60)[None]).logits[0, -1]
    assert logits.log_softmax(0)[int(token)].item() == pytest.approx(float(logprob), abs=0.1)
