"""Drafts from a multi-token prediction head that nemo-ext has trained, in real vLLM. Qwen3.5 runs there in bf16."""

import itertools
import json
import random
import shutil

import numpy as np
import pytest
import torch

from nemo_ext.demo.model import write_demo_model
from nemo_ext.inference.interface import Sampling
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import noise, prompt, write_rows
from tests.support.command import nemo_ext
from tests.support.drafts import (
    SETTINGS,
    UNDRAFTED,
    again,
    deviation,
    new_group,
    route_versions,
    sample,
    sample_across_a_refit,
    tokens_of,
    wake_with,
)
from tests.support.models import recipe_for, roughen, table_weights
from tests.support.reference import Reference
from tests.support.vllm_process import VllmProcess, always_accept_drafts_of
from tests.support.without_ray import quick_nemo_ext

QUESTION = "Describe a picture."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with a tiny random model in `model/`, and in `sft/hf/` that model and its head after SFT on captions."""
    folder = tmp_path_factory.mktemp("mtp")
    write_demo_model(folder / "model", family="qwen3_5_moe")
    words = itertools.product(["small", "large"], ["red", "green", "blue", "yellow"], ["circle", "square", "triangle"])
    things, places, choose = list(map(" ".join, words)), ["above", "below", "beside"], random.Random(0).choice
    captions = [f"A {choose(things)} is {choose(places)} a {choose(things)}." for _ in range(160)]
    write_rows(folder / "rows.jsonl", [{"problem": QUESTION, "answer": caption} for caption in captions])
    settings = (
        "model.path=model data.train=rows.jsonl data.validation=null run.dir=sft run.steps=40 checkpoint.every=0 "
        "algorithm.prompts_per_step=4 train.lr=4e-3 train.mtp_lr=4e-3 rollout.speculation=mtp"
    )
    quick_nemo_ext("train", "tiny-sft", *settings.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def trained(folder):
    return Pretrained(folder / "sft/hf")


@pytest.fixture(scope="module")
def engine(trained):
    with VllmProcess(
        recipe_for(trained.folder, *SETTINGS, "rollout.speculation=mtp", "model.dtype=bfloat16")
    ) as engine:
        wake_with(engine, table_weights(trained.folder, with_mtp=True))
        yield engine


@pytest.fixture(scope="module")
def sampling(trained):
    # Every other answer would have "small" in it, so the head drafts a banned token.
    return Sampling(12, (), (*trained.banned_ids, *trained.chat.tokenizer.encode("m")), temperature=1.0)


@torch.no_grad()
def scores(answers, reference, sampling):
    return torch.cat([reference.logprobs(each, sampling.temperature, sampling.banned_ids) for each in answers]).numpy()


def gaps(answers, reference, sampling):
    """Returns the absolute differences between the sampler's and the reference's log-probs."""
    return abs(scores(answers, reference, sampling) - np.concatenate([each.sampler_logprobs for each in answers]))


def test_a_trained_head_saves_iterations_and_changes_nothing_else(engine, trained, sampling):
    reference = Reference(trained.folder)
    requests = new_group(prompt(trained, f"<image>{QUESTION}", noise(64, 64)), sampling, UNDRAFTED)
    undrafted, slow = sample(engine, requests)
    drafted, fast = sample(engine, [again(request) for request in requests[:3]])
    assert slow == 1 and fast > 1.5
    assert tokens_of(drafted) == tokens_of(undrafted[:3])
    assert not np.isin(tokens_of(drafted), sampling.banned_ids).any()
    assert gaps(drafted, reference, sampling).mean() < min(2 * gaps(undrafted[:3], reference, sampling).mean(), 0.02)
    for answer in drafted:  # bf16 may turn a near tie between two experts
        assert (np.sort(answer.routes) == np.sort(reference.routes(answer))).mean() > 0.97

    engine.run(always_accept_drafts_of, list(set(range(trained.shape.vocab)) - set(sampling.banned_ids)))
    unchecked, _ = sample(engine, [again(request) for request in requests[:2]])
    engine.run(always_accept_drafts_of, [])
    assert deviation(drafted, reference, sampling) < 3 < deviation(unchecked, reference, sampling)


def test_a_refit_in_mid_answer_changes_the_policy_and_the_head(engine, folder, trained, sampling, tmp_path):
    changed = shutil.copytree(trained.folder, tmp_path / "changed")
    roughen(changed)
    requests = new_group(prompt(trained, QUESTION), sampling, 2)
    answers = sample_across_a_refit(engine, requests, table_weights(changed, with_mtp=True))

    folders = [trained.folder, changed]
    references = list(map(Reference, folders))
    versions = np.concatenate([answer.columns["weight_versions"] for answer in answers])
    assert np.count_nonzero(versions == 0) > 3 * len(answers) and versions.any()
    for version, reference in enumerate(references):
        found, own = gaps(answers, reference, sampling), versions == version
        rounded = scores(answers, Reference(folders[version], torch.bfloat16), sampling)
        rounding = abs(rounded - scores(answers, reference, sampling))
        assert found[own].mean() < 2 * rounding[own].mean() < found[~own].mean()
    for answer in answers:
        routes = np.stack([each.routes(answer) for each in references])[route_versions(answer), range(len(answer) - 1)]
        assert (np.sort(answer.routes) == np.sort(routes)).mean() > 0.97

    # The trained policy with the head that it started with gives the same answer, in more iterations.
    weights, untrained = (table_weights(each, with_mtp=True) for each in (trained.folder, folder / "model"))
    results = []
    for head in (untrained, weights):
        engine.sleep()
        wake_with(engine, weights | {name: head[name] for name in trained.mtp_shapes})
        results.append(sample(engine, [again(requests[0], max_new_tokens=7)]))
    (before, slow), (after, fast) = results
    assert tokens_of(before) == tokens_of(after) and fast > 1.4 * slow


_STOCK_VLLM = """
import json, vllm
llm = vllm.LLM(
    "run/hf", speculative_config={"method": "mtp", "num_speculative_tokens": 2}, disable_log_stats=False,
    enforce_eager=True, max_model_len=256, kv_cache_memory_bytes=2**28, limit_mm_per_prompt={"image": 0, "video": 0},
    enable_prefix_caching=False,  # with drafts, that needs Triton
)
options = vllm.SamplingParams(temperature=0, max_tokens=24, logprobs=0)
(answer,) = llm.generate({"prompt_token_ids": %s}, options)[0].outputs
counts = {each.name.removeprefix("vllm:spec_decode_num_"): getattr(each, "value", 0) for each in llm.get_metrics()}
print("ANSWER", json.dumps([answer.token_ids, answer.cumulative_logprob, counts["accepted_tokens"], counts["drafts"]]))
"""


@pytest.mark.parametrize(
    "placement",
    [
        "rollout.placement=separate",
        pytest.param("cluster.gpus_per_node=1 rollout.gpu_memory=0.3", marks=pytest.mark.gpu),  # vLLM sleeps
    ],
)
def test_a_run_drafts_with_the_head_and_replays_its_routes_and_stock_vllm_drafts_with_its_export(
    placement, folder, trained, tmp_path
):
    settings = (
        f"model.path={trained.folder} data.train={folder}/rows.jsonl model.dtype=bfloat16 rollout.engine=vllm "
        f"{placement} rollout.replay_routes=true rollout.speculation=mtp rollout.max_new_tokens=24 "
        "run.dir=run run.steps=2 algorithm.prompts_per_step=1 algorithm.group_size=2 data.validation=null "
        "data.max_tokens=64 train.lr=1e-3 train.warmup_steps=0 faults.restarts=0 faults.engine_restarts=0 "
        "rewards=[nemo_ext.demo.rewards:arbitrary]"
    )
    nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path)
    steps = read_metrics(tmp_path / "run")[1:]
    assert max(step["train/logprob_gap"] for step in steps) < 0.02
    assert np.mean([step["performance/tokens_per_iteration"] for step in steps]) >= 1.8
    assert steps[0]["train/grad_norm"] > 0 and steps[0]["train/mtp_grad_norm"] > 0

    ids = prompt(trained, QUESTION).token_ids.tolist()
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_HOST_IP": "127.0.0.1"}
    variables["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"
    output = nemo_ext(cwd=tmp_path, env=variables, python=["-c", _STOCK_VLLM % ids])
    tokens, logprob, accepted, iterations = json.loads(output.partition("ANSWER")[2].splitlines()[0])
    logits = Reference(tmp_path / "run/hf").model(input_ids=torch.tensor([ids + tokens])).logits[0, len(ids) - 1 : -1]
    assert logits.log_softmax(1)[range(len(tokens)), tokens].sum().item() == pytest.approx(logprob, abs=0.1)
    assert accepted > iterations / 2  # an untrained head has almost none accepted
