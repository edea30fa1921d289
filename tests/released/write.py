"""Wrote surface.json and files.tar.xz. They are evidence of a release, so they are never written again.

It ran in an empty folder, with a checkout of 92c99d8 and then this folder on PYTHONPATH.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
import PIL.Image
from runs import RUNS
from surface import surface

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.qwen3_vl import Qwen3VLMoe

HERE = Path(__file__).parent


def shrink_further(config, shrink=Qwen3VLMoe.shrink):
    shrink(config)
    text = config["text_config"]
    text |= {"num_hidden_layers": 2, "hidden_size": 16, "intermediate_size": 16, "moe_intermediate_size": 4}
    text |= {"num_attention_heads": 1, "num_key_value_heads": 1}
    config["vision_config"] |= {"hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "out_hidden_size": 16}


def write_inputs():
    with mock.patch.object(Qwen3VLMoe, "shrink", shrink_further):
        write_demo_model(Path("model"))
    with open("rows.jsonl", "w") as rows:
        for index in range(6):
            PIL.Image.fromarray(np.full((64, 64, 3), 40 * index, np.uint8)).save(f"{index}.png")
            print(json.dumps({"problem": "What is this?", "images": [f"{index}.png"]}), file=rows)


def main():
    (HERE / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    write_inputs()
    for name, arguments in RUNS.items():
        subprocess.run([sys.executable, "-m", "nemo_ext", "train", *arguments], check=True)
        shutil.rmtree(f"{name}/logs")
        Path(name, ".lock").write_text("")
        if name != "lora":  # one whole run folder is enough
            shutil.rmtree(f"{name}/checkpoints/step-000004")
    with tarfile.open(HERE / "files.tar.xz", "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main()
