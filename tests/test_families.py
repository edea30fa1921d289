"""Every other family against transformers and vLLM."""

import json
import shutil
from contextlib import nullcontext

import pytest
import torch
import transformers
from safetensors.torch import save_file

from nemo_ext.config.data import Data
from nemo_ext.config.layout import plan_layout
from nemo_ext.core.errors import UserError
from nemo_ext.data.records import to_sample
from nemo_ext.demo.model import write_demo_model
from nemo_ext.inference.transformers_engine import TransformersEngine
from nemo_ext.models.pretrained import FAMILIES, Pretrained
from nemo_ext.models.reading import WeightFiles
from nemo_ext.models.released import RELEASED
from nemo_ext.models.tiny import write_tiny_model
from nemo_ext.models.writing import copy_side_files
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.system.files import read_json, write_json
from tests.support.batches import answers_to, mixed_groups, mixed_prompts, noise, requests_for, write_rows
from tests.support.command import nemo_ext
from tests.support.episodes import make_it_say
from tests.support.models import assert_same_weights, engine_settings, recipe_for, roughen, table_weights, weights_in
from tests.support.parity import measure
from tests.support.ranks import on_ranks, whole_tensors
from tests.support.reference import Reference, worst_gap
from tests.support.refit import refit
from tests.support.vllm_process import VllmProcess
from tests.test_parity import COMMON, TEMPERATURE, assert_parity
from tests.test_tools import action

OTHERS = [name for name in FAMILIES if name != "qwen3_vl_moe"]
HYBRIDS, TEXT_ONLY = ["qwen3_5_moe", "qwen3_5"], ["qwen3_moe", "qwen3"]
WITH_A_TOWER = [name for name in OTHERS if name not in TEXT_ONLY]
TP2_PP2 = "parallel.tensor=2 parallel.pipeline=2"


@pytest.fixture(scope="module", params=OTHERS)
def other(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    write_demo_model(folder, family=request.param)
    roughen(folder)
    return Pretrained(folder)


@pytest.fixture(scope="module")
def expected(other):
    logprobs, gradients = Reference(other.folder).grpo(mixed_groups(other), TEMPERATURE, other.banned_ids)
    return logprobs, {name: gradients[other.family.name_in_memory(name)] for name in other.tensor_shapes}


def parity_cases():
    for name in OTHERS:
        everywhere = f"{TP2_PP2} parallel.expert=2" if name.endswith("moe") else TP2_PP2
        layouts = ["", everywhere, f"{everywhere} model.provider=bridge train.recompute=true"]
        if name in HYBRIDS + TEXT_ONLY:
            layouts.append("parallel.context=2")
        if name == "qwen3_5_moe":
            layouts.append("parallel.context=2 parallel.tensor=2 train.recompute=[attention,mlp]")
            layouts.append("parallel.pipeline=2 parallel.virtual_stages=2")
        for layout in layouts:
            is_in_ci = not layout or (name == "qwen3_5_moe" and layout in (everywhere, "parallel.context=2"))
            yield pytest.param(name, layout, marks=[] if is_in_ci else pytest.mark.slow)


@pytest.mark.parametrize(("other", "layout"), list(parity_cases()), indirect=["other"])
def test_fp32_matches_transformers_and_exports_bit_for_bit(layout, other, expected, tmp_path):
    recipe = recipe_for(other.folder, *COMMON, "train.micro_batch_tokens=170", *layout.split())
    assert_parity(on_ranks(recipe, measure, mixed_groups(other), tmp_path), expected)
    assert_same_weights(weights_in(tmp_path), weights_in(other.folder))


@pytest.mark.parametrize(
    ("other", "engine_name"),
    [(name, "transformers") for name in OTHERS]
    + [pytest.param(name, "vllm", marks=pytest.mark.slow) for name in OTHERS if name not in HYBRIDS],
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


@pytest.mark.parametrize("other", WITH_A_TOWER, indirect=True)
def test_ids_and_pixels_equal_the_processors(other):
    pictures, processor = [noise(300, 100), noise(50, 170, 1)], transformers.AutoProcessor.from_pretrained(other.folder)
    content = [{"type": "image"}, {"type": "text", "text": "and"}, {"type": "image"}]
    messages = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    theirs = processor(text=text, images=pictures, return_tensors="pt")
    images = list(map(other.chat.resizer(Data()), pictures))
    ours = other.chat.prompt(to_sample({"messages": messages, "images": ["a", "b"]}, "", ""), images)
    assert ours.token_ids.tolist() == theirs["input_ids"][0].tolist()
    pixels = next(iter(other.family.vision_inputs(other.image_processor, images).values()))
    assert torch.equal(pixels, theirs["pixel_values"].squeeze(0))


def test_the_files_that_transformers_saves_load(other, tmp_path):
    saved = shutil.copytree(other.folder, tmp_path / "saved", ignore=shutil.ignore_patterns("*.safetensors"))
    for original in (True, False):
        Reference(other.folder).model.save_pretrained(saved, save_original_format=original)
        assert WeightFiles(Pretrained(saved)).fingerprint() == WeightFiles(other).fingerprint()
    write_tiny_model(tmp_path / "like", like=saved)
    assert Pretrained(tmp_path / "like").tensor_shapes == other.tensor_shapes


def train_around_a_checkpoint(trainer, worker, groups, folder, saves):
    if saves:
        trainer.train(worker.algorithm.annotate(groups), 1e-3)
    if saves:
        worker.start_saving(folder, in_background=False)
    else:
        worker.load(folder)
    norm = trainer.train(worker.algorithm.annotate(groups), 1e-3)["train/grad_norm"]
    return norm, whole_tensors(worker)


def test_tied_embeddings_stay_tied_across_stages_and_resume_in_another_layout(tmp_path):
    write_demo_model(tmp_path / "model", family="qwen3_vl")
    model, checkpoint = Pretrained(tmp_path / "model"), tmp_path / "tensors"
    checkpoint.mkdir()
    staged = recipe_for(model.folder, "parallel.pipeline=2", "cluster.cpu_ranks=4", "train.eps=1e-4")
    norm, weights = on_ranks(staged, train_around_a_checkpoint, mixed_groups(model), checkpoint, True)
    for recipe in (recipe_for(model.folder, "train.eps=1e-4"), staged):
        resumed = on_ranks(recipe, train_around_a_checkpoint, mixed_groups(model), checkpoint, False)
        assert resumed[0] == pytest.approx(norm, rel=1e-5)
        torch.testing.assert_close(resumed[1], weights, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_qwen2_vl_trains_on_openthinkimg_episodes(tmp_path):
    turns = [action("Zoom", image="img_1", param="[10, 10, 80, 45]"), action("Terminate", ans="7")]
    turns.append(action("DrawHorizontalLineByY", image="img_1", param="y=28.5"))
    write_demo_model(tmp_path / "model", tokens=turns, family="qwen2_vl")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    write_tiny_model(tmp_path / "untied", like=tmp_path / "model")
    model = Pretrained(tmp_path / "untied")
    newline, *ids = (model.chat.tokenizer.encode(text)[0] for text in ("\n", *turns))
    make_it_say(model, {newline: ids} | {index: [model.chat.end_of_turn_id] for index in ids})
    noise(800, 557).save(tmp_path / "chart.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"image_path": "chart.png", "question": "Peak?", "label": "7"}])
    settings = (
        f"model.path=untied data.train={rows} data.validation=null data.max_pixels=200000 run.dir=run run.steps=2 "
        "tools.dialect=openthinkimg tools.use=[zoom,horizontal_line] tools.max_turns=3 rollout.max_new_tokens=900 "
        "algorithm.group_size=8 algorithm.prompts_per_step=2 train.lr=1e-5"
    )
    nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path)
    for step in read_metrics(tmp_path / "run")[1:]:
        assert step["train/turns"] > 1.5 and step["train/tools/Zoom/calls"] > step["train/tools/Zoom/failures"] == 0
        assert step["train/grad_norm"] > 0 and step["train/token_mult_prob_error"] < 1.0001


@pytest.mark.parametrize("size", ["2B", "8B", "32B"])
def test_the_built_in_dense_dimensions_are_the_released_configs(size, real_files, tmp_path):
    shutil.copyfile(real_files / f"qwen3_vl/other_configs/{size}-Instruct.config.json", tmp_path / "config.json")
    expected = Pretrained(tmp_path).tensor_shapes
    (tmp_path / "config.json").write_text(json.dumps(RELEASED[f"Qwen/Qwen3-VL-{size}-Instruct"]))
    assert Pretrained(tmp_path).tensor_shapes == expected


@pytest.mark.parametrize("other", [name for name in OTHERS if not name.endswith("moe")], indirect=True)
def test_what_a_model_cannot_do_is_refused_by_name(other, tmp_path):
    with pytest.raises(UserError, match=r"no experts, so it cannot use parallel\.expert or rollout\.replay_routes"):
        plan_layout(recipe_for(other.folder, "parallel.expert=2", "rollout.replay_routes=true"), other.shape)
    (tmp_path / "config.json").write_text('{"model_type": "llava"}')
    with pytest.raises(UserError, match=f"llava is not supported; these are: {', '.join(FAMILIES)}"):
        Pretrained(tmp_path)


@pytest.mark.parametrize("family", ["qwen2_vl", "qwen2_5_vl"])
def test_the_older_flat_files_load_and_keep_their_keys_on_export(family, tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    write_demo_model(old, family=family)
    config, processor = (read_json(old / f"{name}.json") for name in ("config", "preprocessor_config"))
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}, "torch_dtype": "bfloat16"}
    write_json(old / "config.json", config.pop("text_config") | config | rope | {"hidden_size": 512, "head_dim": None})
    del processor["size"]
    write_json(old / "preprocessor_config.json", processor | {"min_pixels": 3136, "max_pixels": 12845056})
    write_tiny_model(new, like=old)
    model = Pretrained(new)
    assert model.shape.hidden == 128 and model.family.rotary_axes() == [0] * 4 + [1] * 6 + [2] * 6
    copy_side_files([new], old, "float32", model.chat.resizer(Data(max_pixels=200_000)))
    assert read_json(old / "preprocessor_config.json")["max_pixels"] == 200_000
    assert read_json(old / "config.json")["torch_dtype"] == "float32"


def test_a_tied_config_with_another_head_and_a_template_that_drops_calls_are_refused(tmp_path):
    write_demo_model(tmp_path, family="qwen3_vl")
    weights = weights_in(tmp_path)
    embedding = weights["model.language_model.embed_tokens.weight"]
    save_file(weights | {"lm_head.weight": embedding.clone()}, tmp_path / "model.safetensors")
    WeightFiles(Pretrained(tmp_path))
    save_file(weights | {"lm_head.weight": -embedding}, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match="a head of its own"):
        WeightFiles(Pretrained(tmp_path))

    template = tmp_path / "chat_template.jinja"
    template.write_text(template.read_text().replace("message.tool_calls or ", ""))
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "tool_calls": [{"name": "zoom"}]}]
    with pytest.raises(UserError, match="would drop tool_calls"):
        Pretrained(tmp_path).chat.conversation(to_sample({"messages": turns}, "", ""), [])
