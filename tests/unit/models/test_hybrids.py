"""Qwen3.5's settings, dimensions, chat template and tool calls."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file

from nemo_ext.config.data import Data
from nemo_ext.config.layout import plan_layout
from nemo_ext.core.errors import UserError
from nemo_ext.data.dataset import Dataset
from nemo_ext.data.encoder import RowEncoder
from nemo_ext.data.records import to_sample
from nemo_ext.envs.tools.dialects import Qwen
from nemo_ext.envs.tools.function import Tool
from nemo_ext.models.buckets import fill_buckets, plan_buckets
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.models.released import RELEASED
from nemo_ext.models.writing import write_weights
from nemo_ext.run.setup import open_model
from nemo_ext.system.files import read_json, write_json
from tests.support.batches import write_rows
from tests.support.models import recipe_for, rows_from, table_weights, weights_in

COUNTS = {
    "0.8B": 852_985_920,
    "27B": 27_356_728_560,
    "35B-A3B": 35_107_181_936,
    "122B-A10B": 122_562_817_776,
    "397B-A17B": 396_802_360_816,
}
TEMPLATES = ("qwen3_5_think", "qwen3_5_nothink", "qwen3_6")


def test_what_it_cannot_do_is_refused_by_name(hybrid):
    with pytest.raises(UserError, match=r"parallel.context=8 does not divide the model's 4 recurrent key heads"):
        plan_layout(recipe_for(hybrid.folder, "parallel.tensor=2", "parallel.context=4"), hybrid.shape)
    with pytest.raises(UserError, match=r"only with model\.dtype=bfloat16"):
        plan_layout(recipe_for(hybrid.folder, "rollout.engine=vllm"), hybrid.shape)


def test_a_missing_mtp_head_is_named_refused_for_drafting_and_not_claimed_by_an_export(hybrid, model, tmp_path):
    folder, whole = shutil.copytree(hybrid.folder, tmp_path / "model"), WeightFiles(hybrid)
    assert whole.has_mtp and not whole.notes
    weights = {name: tensor for name, tensor in weights_in(folder).items() if not name.startswith("mtp.")}
    save_file(weights, folder / "model.safetensors")
    headless = Pretrained(folder)
    files = WeightFiles(headless)
    assert not files.has_mtp and "lacks 19 tensors of the multi-token prediction head" in files.notes[0]
    assert files.fingerprint() == whole.fingerprint()
    with pytest.raises(UserError, match=r"rollout\.speculation=mtp needs the head's weights"):
        open_model(recipe_for(folder, "rollout.speculation=mtp", base="tiny-sft"))
    with pytest.raises(UserError, match=r"rollout\.speculation=mtp needs a model with"):
        open_model(recipe_for(model.folder, "rollout.speculation=mtp", base="tiny-sft"))

    rows = rows_from(table_weights(hybrid.folder))  # not from `folder`, whose mapped file is about to be overwritten
    buckets = fill_buckets(plan_buckets(headless.tensor_shapes, torch.float32, 2**30), rows)
    write_weights(folder, headless, torch.float32, buckets)
    assert read_json(folder / "config.json")["text_config"]["mtp_num_hidden_layers"] == 0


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
    """A tool that returns its arguments as a dict."""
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
