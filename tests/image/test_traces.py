"""The CUDA branch of the 30B and 235B recipes at full size, on fake tensors, and the plan against it."""

import json
import shutil

import pytest

from nemo_ext.config.loading import load_recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.plan.memory import estimate_memory
from tests.image.tracing import trace

RECIPE_30B, RECIPE_235B = "qwen3-vl-30b-a3b-grpo-geo3k", "qwen3-vl-235b-a22b-grpo-geo3k"
CONFIGS = {RECIPE_30B: "30B-A3B-Instruct/config.json", RECIPE_235B: "other_configs/235B-A22B-Instruct.config.json"}
LAYOUTS = {
    RECIPE_30B: "parallel.tensor=2 parallel.pipeline=1 parallel.expert=8 train.optimizer_offload=0.4",
    RECIPE_235B: "parallel.tensor=4 parallel.pipeline=8 parallel.expert=8 train.optimizer_offload=1.0",
}
ALLOWANCES = {"runtime", "attention workspace", "engine asleep", "engine workspace"}
ENGINES = {"engine weights", "engine cache", "refit buffers"}  # vLLM is not in the trace


def model_folder(name, qwen_dir, folder, layers=None):
    shutil.copytree(qwen_dir, folder, copy_function=shutil.copyfile)
    config = json.loads((qwen_dir.parent / CONFIGS[name]).read_text())
    config["text_config"]["num_hidden_layers"] = layers or config["text_config"]["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_planned(what, planned, traced, beside=0):
    print(f"{what}: traced {traced / 1e9:.2f} GB, planned {planned / 1e9:.2f}")
    assert traced <= planned and planned + beside <= 1.1 * (traced + beside), what


@pytest.mark.parametrize(
    ("name", "stage", "virtual"),
    [
        (RECIPE_30B, 0, 1),  # its only stage
        (RECIPE_235B, 0, 2),
        (RECIPE_235B, 7, 1),
    ],
)
def test_the_plan_is_never_below_the_trace_and_within_a_tenth_of_it(name, stage, virtual, qwen_dir, tmp_path):
    folder = model_folder(name, qwen_dir, tmp_path / "model")
    settings = f"{LAYOUTS[name]} parallel.virtual_stages={virtual} train.recompute=true"
    traced = trace(tmp_path, stage, name, f"model.path={folder}", *settings.split())
    assert traced["backends"] == (
        "bridge provider, transformer_engine layers, TEGroupedMLP, TransformerEngineAttention attention, triton loss"
    )
    recipe = load_recipe(name, settings.split())
    estimate = estimate_memory(recipe, Pretrained(folder))
    assert stage in (0, estimate.layout.pipeline - 1) and estimate.stages[stage].keys() == traced["peaks"].keys()
    for phase, parts in estimate.stages[stage].items():
        trainers = sum(size for part, size in parts.items() if part not in ALLOWANCES | ENGINES)
        # While the engine generates, the trainer holds too little for a tenth of that alone to mean anything.
        beside = parts["engine weights"] if phase == "generate" else 0
        assert_planned(phase, trainers, traced["peaks"][phase]["cuda"], beside)
    on_the_host = (
        estimate.host["offloaded optimizer"] + estimate.host["parked trainer"]
    ) / recipe.cluster.gpus_per_node
    assert_planned("host", on_the_host, max(peaks["cpu"] for peaks in traced["peaks"].values()))


def test_a_tensor_left_on_the_cpu_fails_the_trace(qwen_dir, tmp_path):
    folder = model_folder(RECIPE_30B, qwen_dir, tmp_path / "model", layers=3)
    misplace = """
import nemo_ext.trainer.micro_batch as module
targets = module.MicroBatch.targets
module.MicroBatch.targets = lambda batch, device: targets(batch, "cpu")
"""
    with pytest.raises(RuntimeError, match=r"(?s)losses\.py.*two devices, (cpu and cuda:0|cuda:0 and cpu)"):
        trace(tmp_path, 0, RECIPE_30B, f"model.path={folder}", before=misplace)
