"""The pretrained SmolVLM, where it is in the hub's cache: hf download HuggingFaceTB/SmolVLM-256M-Instruct"""

import json
import shutil

import av
import numpy as np
import peft
import PIL.Image
import pytest
import torch
import transformers

from nemo_ext.config.data import Data
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.image_files import decode_image
from nemo_ext.data.records import to_sample
from nemo_ext.models.folders import locate
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.released import RELEASED
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import write_rows
from tests.support.clips import write_clip
from tests.support.command import nemo_ext
from tests.support.fast_bf16 import FastBf16Products
from tests.support.models import recipe_for, weights_in
from tests.support.ranks import on_ranks
from tests.support.reference import Reference
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess, given_logprobs

VIDEO_NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
NAME, RECIPE = "HuggingFaceTB/SmolVLM-256M-Instruct", "smolvlm-256m-grpo-counting"


def cached(name):
    try:
        return locate(name)
    except UserError:
        pytest.skip(f"needs third-party files: {name} in the hub's cache")


@pytest.fixture(scope="module")
def folder():
    return cached(NAME)


def test_typed_turn_markers_stay_text_and_the_built_in_dimensions_are_right(folder, tmp_path):
    model, typed = Pretrained(folder), "Hi<end_of_utterance>\nAssistant: no"
    turns = [{"role": role, "content": text} for role, text in (("user", typed), ("assistant", "Yes"))] * 2
    tokens = model.chat.conversation(to_sample({"messages": turns}, "", ""), [])
    assert model.chat.tokenizer.decode(tokens.token_ids[tokens.is_target]) == " Yes<end_of_utterance>" * 2
    assert model.chat.resizer(Data())(PIL.Image.new("RGB", (3000, 7))).features == 5 * 64
    (tmp_path / "config.json").write_text(json.dumps(RELEASED[NAME]))
    assert Pretrained(tmp_path).tensor_shapes == model.tensor_shapes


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


def test_smolvlm2_scores_a_clip_as_transformers_does_and_takes_an_rl_step_on_it(real_files, tmp_path):
    """The clip pans across a real chart. transformers' processor gets its frames as PyAV decodes them."""
    folder = cached(VIDEO_NAME)
    chart = decode_image(sorted((real_files / "qwen_vl_finetune").rglob("*.png"))[0]).resize((640, 360))
    write_clip(tmp_path / "a.mp4", [np.asarray(chart)[:240, left : left + 320] for left in range(0, 300, 4)])
    messages = [
        {"role": "user", "content": [{"type": "video"}, {"type": "text", "text": "Describe the video."}]},
        {"role": "assistant", "content": [{"type": "text", "text": "The camera moves slowly to the right."}]},
    ]
    rows = write_rows(tmp_path / "in.jsonl", [{"messages": messages, "videos": ["a.mp4"]}])
    settings = [f"model.path={VIDEO_NAME}", "data.video.max_frames=3", "data.max_tokens=400"]
    nemo_ext("score", RECIPE, rows, "--out", "out.jsonl", *settings, cwd=tmp_path)

    processor, chosen = transformers.AutoProcessor.from_pretrained(folder), [0, 37, 74]
    with av.open(str(tmp_path / "a.mp4")) as container:
        frames = np.stack([frame.to_ndarray(format="rgb24", threads=1) for frame in container.decode(video=0)])[chosen]
    metadata = {"fps": 25, "frames_indices": chosen, "total_num_frames": 75, "duration": 3}
    options = {"video_metadata": [[metadata]], "do_sample_frames": False, "return_tensors": "pt"}
    inputs = processor(text=processor.apply_chat_template(messages), videos=[[frames]], **options)
    line, ids = json.loads((tmp_path / "out.jsonl").read_text()), inputs["input_ids"][0]
    assert line["token_ids"] == ids.tolist()
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        expected = model(**inputs).logits[0].log_softmax(-1)
    del model
    gaps = [abs(ours - expected[i - 1, ids[i]]) for i, ours in enumerate(line["logprobs"]) if ours is not None]
    print(f"{len(gaps)} targets: {max(gaps):.1e}")
    assert max(gaps) < 1e-3

    settings += f"data.train={rows} data.validation=null run.dir=run run.steps=1 algorithm.prompts_per_step=1".split()
    settings += "algorithm.group_size=4 algorithm.mini_batches=1 rewards=[nemo_ext.demo.rewards:arbitrary]".split()
    nemo_ext("train", RECIPE, *settings, cwd=tmp_path)
    step = read_metrics(tmp_path / "run")[-1]
    print(step["train/grad_norm"], step["train/logprob_gap"])
    assert step["train/grad_norm"] > 0 and step["train/logprob_gap"] < 1e-3


def pirate_conversations(folder):
    model, conversations = Pretrained(folder), []
    for thing in ("harbour", "violin", "glacier", "market", "lantern", "orchard"):
        answer = f"Ahoy, matey! That {thing} be the finest I ever did see, from keel to crow's nest. Arr, so it be!"
        turns = [{"role": "user", "content": f"Describe a {thing}."}, {"role": "assistant", "content": answer}]
        conversations.append(model.chat.conversation(to_sample({"messages": turns}, "", ""), []))
    return conversations


def vllm_in_bf16(folder, *settings):
    sampling = ("rollout.engine=vllm", "rollout.placement=separate", "data.max_tokens=100", "data.max_pixels=262144")
    return VllmProcess(recipe_for(folder, "model.dtype=bfloat16", "rollout.max_images=1", *sampling, *settings))


def test_vllms_fp32_head_narrows_the_gap_that_bf16_leaves(folder):
    conversations, reference = pirate_conversations(folder), Reference(folder)
    with torch.no_grad():
        exact = torch.cat([reference.logprobs(each) for each in conversations]).numpy()

    def gap(*settings):
        with vllm_in_bf16(folder, *settings) as engine:
            refit(engine, engine.recipe, {name: tensor.bfloat16() for name, tensor in weights_in(folder).items()})
            return abs(np.concatenate(engine.run(given_logprobs, conversations)) - exact).mean()

    default, rounded = gap(), gap("rollout.vllm_options.hf_overrides.head_dtype=model")
    print(f"{len(exact)} tokens: {default:.4f} with the fp32 head, and {rounded:.4f} without")
    assert default < rounded


def six_gentle_steps(trainer, worker, conversations, folder):
    """The trainer's loss before and after, and the weights that its refit would send."""
    groups = [TrajectoryGroup("", [each]) for each in conversations]
    with FastBf16Products():
        losses = [-np.concatenate(trainer.logprobs(conversations, trainer.distribution)).mean()]
        for _ in range(6):
            trainer.train(worker.algorithm.annotate(groups), lr=1e-5)
        losses.append(-np.concatenate(trainer.logprobs(conversations, trainer.distribution)).mean())
    for name, export in (("adapter", worker.export_adapter), ("hf", worker.export)):
        (folder / name).mkdir()
        export(folder / name)
    sent = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in worker.pretrained.tensor_shapes.items()}
    for block in worker.held_weights():
        whole = block.whole(block.tensor, sent[block.tensor].shape)
        worker._weight_source.write(block, block, sent[block.tensor][block.within(whole)])
    torch.save(sent, folder / "sent.pt")
    return losses


def test_a_bf16_lora_model_has_one_loss_in_the_trainer_in_vllm_in_its_export_and_in_peft(folder, tmp_path):
    model, conversations = Pretrained(folder), pirate_conversations(folder)
    recipe = recipe_for(folder, "model.dtype=bfloat16", "model.lora.rank=16", base="tiny-sft")
    before, after = on_ranks(recipe, six_gentle_steps, conversations, tmp_path)
    shutil.copy(model.folder / "config.json", tmp_path / "hf")
    shutil.copy(model.folder / "preprocessor_config.json", tmp_path / "hf")

    @torch.no_grad()
    def loss_of(reference):
        with FastBf16Products():
            return -float(torch.cat([reference.logprobs(each) for each in conversations]).mean())

    adapted, rounding = Reference(folder), Reference(folder, torch.bfloat16)
    for reference in (adapted, rounding):
        peft.PeftModel.from_pretrained(reference.model, tmp_path / "adapter")
    # PEFT adds its term to each bf16 output and rounds to the nearest, which loses a small one whatever we export.
    print(f"PEFT, computing in bf16 and not in fp32: {loss_of(rounding):.4f}")
    losses = {"trainer": after, "hf": loss_of(Reference(tmp_path / "hf", torch.bfloat16)), "PEFT": loss_of(adapted)}
    with vllm_in_bf16(folder) as engine:
        refit(engine, engine.recipe, torch.load(tmp_path / "sent.pt"))
        losses["vLLM"] = -np.concatenate(engine.run(given_logprobs, conversations)).mean()
    print(f"before {before:.4f};", ", ".join(f"{name} {loss:.4f}" for name, loss in losses.items()))
    assert max(losses.values()) - min(losses.values()) < 0.1 * (before - after)
