"""Records a release for the tests: the names that it offers, in surface.json, and files that it wrote, in files.tar.xz.

Usage: python write.py COMMIT

Run it in an empty folder, with a checkout of that commit first on PYTHONPATH. The two files go to a folder named COMMIT
beside this script. They are evidence of the release, so they are written only once.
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


def main(out):
    out.mkdir()
    (out / "surface.json").write_text(json.dumps(surface(), indent=1) + "\n")
    write_inputs()
    for name, arguments in RUNS.items():
        subprocess.run([sys.executable, "-m", "nemo_ext", "train", *arguments], check=True)
        shutil.rmtree(f"{name}/logs")
        Path(name, ".lock").write_text("")
        if name != "lora":  # one whole run folder is enough
            shutil.rmtree(f"{name}/checkpoints/step-000004")
    with tarfile.open(out / "files.tar.xz", "w:xz") as archive:
        archive.add(".")


if __name__ == "__main__":
    main(Path(__file__).parent / sys.argv[1])
