"""What is particular to Qwen3.5. test_families.py holds its numbers to transformers'."""

import json
import math
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import save_file

from nemo_ext.config.data import Data
from nemo_ext.config.layout import plan_layout
from nemo_ext.core.errors import UserError
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.records import to_sample
from nemo_ext.demo.model import write_demo_model
from nemo_ext.envs.tools.dialects import Qwen
from nemo_ext.envs.tools.function import Tool
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.models.released import RELEASED
from nemo_ext.models.writing import copy_side_files
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.system.files import read_json, write_json
from tests.support.batches import answers_to, mixed_groups, mixed_prompts, requests_for, write_rows
from tests.support.command import nemo_ext
from tests.support.models import recipe_for, roughen, table_weights, weights_in
from tests.support.parity import assert_within_the_bf16_bound, measure
from tests.support.ranks import on_ranks
from tests.support.reference import Reference, relative_errors
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess
from tests.test_families import train_around_a_checkpoint

COUNTS = {
    "0.8B": 852_985_920,
    "27B": 27_356_728_560,
    "35B-A3B": 35_107_181_936,
    "122B-A10B": 122_562_817_776,
    "397B-A17B": 396_802_360_816,
}
TEMPLATES = ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6")


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    write_demo_model(folder, family="qwen3_5_moe")
    roughen(folder)
    return Pretrained(folder)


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


@pytest.mark.slow
def test_bf16_errs_at_most_twice_as_much_as_transformers_does(hybrid):
    groups = mixed_groups(hybrid, longer_by=40)
    theirs, exact = (
        Reference(hybrid.folder, dtype).grpo(groups, 1, hybrid.banned_ids) for dtype in (torch.bfloat16, torch.float32)
    )
    recipe = recipe_for(hybrid.folder, "model.dtype=bfloat16", "train.micro_batch_tokens=600")
    for ours in on_ranks(recipe, measure, groups):
        assert_within_the_bf16_bound(ours, theirs, exact)


@pytest.mark.slow
def test_a_checkpoint_resumes_in_another_layout(hybrid, tmp_path):
    split = "parallel.tensor=2 parallel.context=2 parallel.expert=2 train.overlap_grad_reduce=true "
    split += "train.overlap_param_gather=true"
    recipes = [recipe_for(hybrid.folder, "train.eps=1e-4", *layout.split()) for layout in (split, "")]
    norm, weights = on_ranks(recipes[0], train_around_a_checkpoint, mixed_groups(hybrid), tmp_path, True)
    resumed = on_ranks(recipes[1], train_around_a_checkpoint, mixed_groups(hybrid), tmp_path, False)
    assert resumed[0] == pytest.approx(norm, rel=1e-5)
    torch.testing.assert_close(resumed[1], weights, atol=1e-5, rtol=0)


def mean_gap(reference, answers, model):
    with torch.no_grad():
        scores = torch.cat([reference.logprobs(answer, 0.6, model.banned_ids) for answer in answers])
    return scores, float((scores - torch.cat([torch.tensor(each.sampler_logprobs) for each in answers])).abs().mean())


@pytest.mark.slow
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


@pytest.mark.slow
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


def test_what_it_cannot_do_is_refused_by_name(hybrid):
    with pytest.raises(UserError, match=r"parallel.context=8 does not divide the model's 4 recurrent key heads"):
        plan_layout(recipe_for(hybrid.folder, "parallel.tensor=2", "parallel.context=4"), hybrid.shape)
    with pytest.raises(UserError, match=r"only with model\.dtype=bfloat16"):
        plan_layout(recipe_for(hybrid.folder, "rollout.engine=vllm"), hybrid.shape)


def test_drafting_layers_are_named_and_an_export_does_not_claim_them(hybrid, tmp_path):
    folder, export = shutil.copytree(hybrid.folder, tmp_path / "model"), tmp_path / "export"
    save_file(weights_in(folder) | {"mtp.fc.weight": torch.ones(2, 2)}, folder / "model.safetensors")
    config = read_json(folder / "config.json")
    config["text_config"]["mtp_num_hidden_layers"] = 1
    write_json(folder / "config.json", config)
    (note,) = WeightFiles(Pretrained(folder)).notes
    assert "1 tensors for multi-token prediction" in note
    export.mkdir()
    copy_side_files([folder], export, "float32")
    assert read_json(export / "config.json")["text_config"]["mtp_num_hidden_layers"] == 0


@pytest.mark.parametrize("size", COUNTS)
def test_the_built_in_dimensions_are_the_released_configs(size, real_files, tmp_path):
    write_json(tmp_path / "config.json", RELEASED[f"Qwen/Qwen3.5-{size}"])
    built_in = Pretrained(tmp_path)
    assert sum(map(math.prod, built_in.tensor_shapes.values())) == COUNTS[size]
    name = "Qwen3.5-0.8B/config.json" if size == "0.8B" else f"other_configs/Qwen3.5-{size}.config.json"
    shutil.copyfile(real_files / "qwen3_5" / name, tmp_path / "config.json")
    released = Pretrained(tmp_path)
    assert (released.shape, released.tensor_shapes) == (built_in.shape, built_in.tensor_shapes)
    assert released.family.rotary_axes() == [0, 1, 2] * 10 + [0, 1]


def with_template(name, hybrid, real_files, folder):
    shutil.copytree(hybrid.folder, folder)
    shutil.copyfile(real_files / f"qwen3_5/chat_template_{name}.jinja", folder / "chat_template.jinja")
    return Pretrained(folder)


@pytest.mark.parametrize("template", TEMPLATES)
def test_the_templates_options_decide_the_prompt_and_what_sft_trains(template, hybrid, real_files, tmp_path):
    model = with_template(template, hybrid, real_files, tmp_path / "model")
    rows = str(write_rows(tmp_path / "rows.jsonl", [{"problem": "Two plus two?", "answer": "4"}]))
    for thinks, opening, target in [(True, "<think>\n", "\n</think>\n\n4"), (False, "<think>\n\n</think>\n\n", "4")]:
        data = Data(template_options={"enable_thinking": thinks})
        chat = model.chat_for(data)
        prompt, whole = (Dataset(rows, RowEncoder(data, chat, as_prompts=each)).usable(0) for each in (True, False))
        assert chat.tokenizer.decode(prompt.tokens.token_ids).endswith(f"assistant\n{opening}")
        assert chat.tokenizer.decode(whole.tokens.token_ids[whole.tokens.is_target]) == f"{target}<|im_end|>"
        assert any("empty thought" in warning for warning in whole.sample.warnings) == thinks
    with pytest.raises(UserError, match=r"does not use data\.template_options\.enable_thinkng"):
        model.chat_for(Data(template_options={"enable_thinkng": False}))
    with pytest.raises(UserError, match="not the recipe's to set"):
        model.chat_for(Data(template_options={"tools": []}))


def search(words: str, count: int, exact: bool, box: list[float], note: str | None = "", code: str = "") -> dict:
    """Gives back what it got."""
    return {"words": words, "count": count, "exact": exact, "box": box, "note": note, "code": code}


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_call_as_the_template_writes_it_reaches_the_tool_with_its_types(template, hybrid, real_files, tmp_path):
    chat = with_template(template, hybrid, real_files, tmp_path / "model").chat
    arguments = {"words": "007", "count": 3, "exact": True, "box": [1, 2.5], "note": None, "code": "\n  a < b\n"}
    calls = [{"name": "search", "arguments": json.dumps(arguments)}] * 2
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "Well.", "tool_calls": calls}]
    text = chat.tokenizer.decode(chat.turn_ids(to_sample({"messages": turns}, "", "").messages[1]))
    tool, read = Tool("search", search, 1000), Qwen().calls(text)
    assert [tool(Qwen().arguments(call, tool)[0], None) for call in read] == [arguments] * 2


@pytest.mark.parametrize(
    "body",
    [
        "<function=f><parameter=a>1</parameter>",
        "<function=f>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>",
        "<function=f><parameter=a>1</parameter><parameter=a>2</parameter></function>",
        "<function=f>stray</function>",
    ],
)
def test_tags_out_of_order_are_a_malformed_call(body):
    (failure,) = Qwen().calls(f"<tool_call>{body}</tool_call>")
    assert failure.kind == "malformed" and "<parameter=KEY>" in str(failure)
