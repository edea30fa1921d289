"""The image's environment on a machine without a GPU, such as a login node. Nothing here is a stand-in."""

import os
import re
import secrets
import subprocess
import sys

from nemo_ext.config.requirements import require
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.command import REPOSITORY, nemo_ext

CHECK = REPOSITORY / "containers" / "check.py"


def test_the_libraries_load_together_and_once_even_beside_a_systems_cudnn(tmp_path):
    (tmp_path / "lib").mkdir()
    for name in ("libcudnn.so.9", "libcudnn_graph.so.9"):
        subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / "lib" / name], check=True)
    system = {"CUDNN_HOME": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "lib")}
    assert "transformer-engine 2.21" in nemo_ext(cwd=tmp_path, env=system, python=[CHECK])


def test_the_check_sees_a_library_that_is_loaded_twice(tmp_path):
    program = f"import ctypes, runpy; twice = runpy.run_path({str(CHECK)!r})['loaded_twice']\n"
    for name in ("libnccl.so.2", "libnccl.so.2.1"):
        subprocess.run(["cc", "-shared", "-x", "c", os.devnull, "-o", tmp_path / name], check=True)
        program += f"ctypes.CDLL({str(tmp_path / name)!r}); print(list(twice()))\n"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n['libnccl']\n"


def test_a_cpu_recipe_trains_through_bridge_with_a_home_that_cannot_be_written(model_dir, tmp_path):
    settings = f"model.path={model_dir} model.provider=bridge model.dtype=bfloat16 run.dir=run run.steps=2 "
    settings += "algorithm.prompts_per_step=4 algorithm.group_size=4 rewards=[nemo_ext.demo.rewards:arbitrary] "
    settings += "cluster.runtime=ray"  # as every Slurm job has it
    read_only = {"HOME": "/proc/nowhere", "RAY_AUTH_TOKEN": secrets.token_hex()}  # under Slurm, a job has its own token
    output = nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path, env=read_only)
    assert "bridge provider, local layers" in output
    assert all(line["train/grad_norm"] > 0 for line in read_metrics(tmp_path / "run")[1:])


def test_the_demo_learns(tmp_path):
    before, after, _ = map(float, re.findall(r"(?:GRPO|blanked) +(\d\.\d+)", nemo_ext("demo", cwd=tmp_path)))
    assert before <= 0.4 and after >= 0.85


def test_the_30b_recipe_rehearses(qwen_dir, real_files, tmp_path):
    problems = real_files / "geometry3k" / "problems.jsonl"
    local = [f"model.path={qwen_dir}", f"data.train={problems}", f"data.validation={problems}"]
    assert "The rehearsal passed" in nemo_ext("rehearse", "qwen3-vl-30b-a3b-grpo-geo3k", *local, cwd=tmp_path)


def test_qwen3_5_rehearses_beside_flash_linear_attention(real_files, tmp_path):
    require(["fla-core"])
    problems = real_files / "geometry3k" / "problems.jsonl"
    local = [f"data.train={problems}", f"data.validation={problems}"]
    assert "The rehearsal passed" in nemo_ext("rehearse", "qwen3.5-35b-a3b-grpo-geo3k", *local, cwd=tmp_path)
