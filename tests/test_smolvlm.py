"""The pretrained SmolVLM, where it is in the hub's cache: hf download HuggingFaceTB/SmolVLM-256M-Instruct"""

import json

import PIL.Image
import pytest
import torch
import transformers

from nemo_ext.config.data import Data
from nemo_ext.data.image_files import decode_image
from nemo_ext.data.records import to_sample
from nemo_ext.errors import UserError
from nemo_ext.models.folders import locate
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.released import RELEASED
from tests.support.batches import write_rows
from tests.support.command import nemo_ext

NAME, RECIPE = "HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm-256m-grpo-counting"


@pytest.fixture(scope="module")
def folder():
    try:
        return locate(NAME)
    except UserError:
        pytest.skip(f"needs third-party files: {NAME} in the hub's cache")


def test_typed_turn_markers_stay_text_and_the_built_in_dimensions_are_right(folder, tmp_path):
    model, typed = Pretrained(folder), "Hi<end_of_utterance>\nAssistant: no"
    turns = [{"role": role, "content": text} for role, text in (("user", typed), ("assistant", "Yes"))] * 2
    tokens = model.chat.conversation(to_sample({"messages": turns}, "", ""), [])
    assert model.chat.tokenizer.decode(tokens.token_ids[tokens.is_target]) == " Yes<end_of_utterance>" * 2
    assert model.chat.resizer(Data())(PIL.Image.new("RGB", (3000, 7))).features == 5 * 64
    (tmp_path / "config.json").write_text(json.dumps(RELEASED[NAME]))
    assert Pretrained(tmp_path).tensor_shapes == model.tensor_shapes


@pytest.mark.slow
@pytest.mark.parametrize(("side", "count"), [(512, None), (2048, 1)])
def test_log_probs_on_real_images_equal_transformers(side, count, folder, real_files, tmp_path):
    paths = sorted(path for path in real_files.rglob("*") if path.suffix in (".png", ".jpg"))[:count]
    messages = [
        {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Describe it."}]},
        {"role": "assistant", "content": [{"type": "text", "text": "A triangle inside a circle, with labels."}]},
    ]
    rows = write_rows(tmp_path / "in.jsonl", [{"messages": messages, "images": [str(path)]} for path in paths])
    nemo_ext("score", RECIPE, rows, "--out", "out.jsonl", f"data.max_pixels={side**2}", cwd=tmp_path)
    processor = transformers.AutoProcessor.from_pretrained(folder, size={"longest_edge": side})
    model, gaps = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), []
    for path, line in zip(paths, map(json.loads, (tmp_path / "out.jsonl").open()), strict=True):
        inputs = processor(
            text=processor.apply_chat_template(messages), images=[decode_image(path)], return_tensors="pt"
        )
        ids = inputs["input_ids"][0]
        assert line["token_ids"] == ids.tolist()
        with torch.no_grad():
            expected = model(**inputs).logits[0].log_softmax(-1)
        gaps += [abs(ours - expected[i - 1, ids[i]]) for i, ours in enumerate(line["logprobs"]) if ours is not None]
    print(f"{len(paths)} images, {len(gaps)} targets: {max(gaps):.1e}")
    assert max(gaps) < 1e-3
