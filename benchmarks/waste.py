"""Counts what the trainer's CUDA code would do on an H100: bytes moved, kernels launched and compiled, routes sorted.

It needs no GPU, but does need the image's environment (`make image-env`) and the model configs that
NEMO_EXT_TEST_DATA names. One rank of each recipe runs at its real width, with a few layers, on fake tensors.
`tests/image/counting.py` says what is counted. These are counts, and not times.

Usage: .venv-image/bin/python -m benchmarks.waste [--by-kernel] [CHECKOUT...]
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path

from tests.image.counting import count

ROOT = Path(__file__).parents[1]
# By name: the recipe, its model's config, and how many of its layers to keep.
MODELS = {
    "hybrid": ("qwen3.5-35b-a3b-grpo-geo3k", "qwen3_5/other_configs/Qwen3.5-35B-A3B.config.json", 4),
    "full": ("qwen3-vl-30b-a3b-grpo-geo3k", "qwen3_vl/30B-A3B-Instruct/config.json", 3),
    "LoRA": ("qwen3-vl-30b-a3b-grpo-geo3k-lora", "qwen3_vl/30B-A3B-Instruct/config.json", 3),
}
# The recipes change from one checkout to the next, so whatever affects the counts is fixed here.
TENSOR = 2
SETTINGS = (
    f"parallel.tensor={TENSOR} parallel.pipeline=1 parallel.virtual_stages=1 parallel.expert=8 model.provider=direct "
    "parallel.stage_layers=null train.micro_batch_tokens=16384 train.recompute=true train.optimizer_offload=0"
)


def counts_of(name, checkout, data, scratch, *more):
    """Returns the counts for one of `MODELS`, from the code in `checkout`.

    `data` is the folder of model configs, and `more` are overrides of the recipe.
    """
    recipe, file, layers = MODELS[name]
    folder = scratch / name
    # The tokenizer is needed only to load the folder, so one serves both families.
    shutil.copytree(data / "qwen3_vl" / "30B-A3B-Instruct", folder, copy_function=shutil.copyfile, dirs_exist_ok=True)
    config = json.loads((data / file).read_text())
    config["text_config"]["num_hidden_layers"] = layers
    if "layer_types" in config["text_config"]:
        del config["text_config"]["layer_types"][:-layers]
    config["vision_config"] |= {"depth": 1, "deepstack_visual_indexes": []}
    (folder / "config.json").write_text(json.dumps(config))
    return count(checkout, scratch, recipe, f"model.path={folder}", *SETTINGS.split(), *more)


def figures(counts):
    """Returns the report's figures by name, from the counts for all of `MODELS`."""

    def total(name, part, what):
        return sum(counts[name][part][what].values())

    def later(name):
        return total(name, "first pack", "compiled"), total(name, "later packs", "compiled")

    full, lora = (total(name, "layer", "kernels") for name in ("full", "LoRA"))
    return {
        f"GB that a DeltaNet mixer moves for {counts['hybrid']['tokens']} tokens": round(
            total("hybrid", "mixer", "bytes") / 1e9, 1
        ),
        "Kernels of a fully trained layer": full,
        "Kernels of a LoRA layer": lora,
        "Their ratio": round(lora / full, 2),
        "Sorts of each route by a rank, in a scoring pass and an update": (
            counts["full"]["first pack"]["sorted_routes"] / (counts["full"]["tokens"] / TENSOR)
        ),
        **{f"Compiled at start-up, {name}": total(name, "start-up", "compiled") for name in MODELS},
        **{f"Compiled for the first pack and for later ones, {name}": later(name) for name in MODELS},
    }


def main():
    """Prints the figures of each checkout that the command line names, or of this one."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkouts", nargs="*", type=Path, default=[ROOT])
    parser.add_argument("--by-kernel", action="store_true", help="also print every count, as JSON")
    given = parser.parse_args()
    if "NEMO_EXT_TEST_DATA" not in os.environ:
        parser.error("set NEMO_EXT_TEST_DATA to the folder of model configs that docs/development.md describes")
    for checkout in given.checkouts:
        with tempfile.TemporaryDirectory() as scratch:
            data = Path(os.environ["NEMO_EXT_TEST_DATA"])
            counts = {name: counts_of(name, checkout.absolute(), data, Path(scratch)) for name in MODELS}
        print(checkout, *(f"  {name}: {value}" for name, value in figures(counts).items()), sep="\n", flush=True)
        if given.by_kernel:
            print(json.dumps(counts, indent=1))


if __name__ == "__main__":
    main()
