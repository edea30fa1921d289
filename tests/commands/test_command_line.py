"""The command line: whole runs on real files, mistakes, signals and imports."""

import ipaddress
import json
import re
import signal
import subprocess
import sys

import numpy as np
import PIL.Image
import psutil
import pytest
import torch
import transformers

from nemo_ext.config.loading import load_recipe
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import noise, write_rows
from tests.support.command import Command, nemo_ext
from tests.support.models import weights_in

FOUR_RANKS = ("parallel.tensor=2", "parallel.pipeline=2", "parallel.expert=2")


def test_grpo_on_geometry3k_with_qwens_tokenizer_exports_a_complete_folder(tiny_qwen_dir, real_files, tmp_path):
    problems = real_files / "geometry3k" / "problems.jsonl"
    overrides = [f"model.path={tiny_qwen_dir}", f"data.train={problems}", f"data.validation={problems}", "run.dir=run"]
    overrides += ["rewards=[nemo_ext.demo.rewards:arbitrary]", "data.max_pixels=40000", "rollout.temperature=0.8"]
    overrides += ["run.steps=2", "algorithm.prompts_per_step=4", "algorithm.group_size=4", "train.lr=1e-2"]
    nemo_ext("train", "tiny-grpo", *overrides, *FOUR_RANKS, "rollout.replicas=2", cwd=tmp_path)

    start, *steps = read_metrics(tmp_path / "run")
    assert "validation/accuracy/problems" in start
    assert all(step["train/grad_norm"] > 0 and step["train/token_mult_prob_error"] < 1.0001 for step in steps)
    assert load_recipe(str(tmp_path / "run" / "recipe.yaml")).parallel.pipeline == 2
    exported, before = tmp_path / "run" / "hf", weights_in(tiny_qwen_dir)
    assert not any(torch.equal(tensor, before[name]) for name, tensor in weights_in(exported).items())
    processor = transformers.AutoProcessor.from_pretrained(exported)
    assert processor.image_processor.size["longest_edge"] == 40000
    content = [{"type": "image", "image": noise(640, 480)}, {"type": "text", "text": "Find x."}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        tokenize=True,
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(exported)
    assert model.generation_config.top_k == 20
    assert model.generate(**inputs, max_new_tokens=2).shape[1] == inputs["input_ids"].shape[1] + 2


def test_sft_on_llava_files_lowers_the_loss(tiny_qwen_dir, real_files, tmp_path):
    rows = real_files / "qwen_vl_finetune" / "demo" / "single_images.json"
    overrides = [f"model.path={tiny_qwen_dir}", f"data.train={rows}", f"data.validation={rows}", "run.dir=run"]
    nemo_ext("train", "tiny-sft", *overrides, "run.steps=4", "algorithm.prompts_per_step=3", *FOUR_RANKS, cwd=tmp_path)
    metrics = read_metrics(tmp_path / "run")
    assert metrics[1]["train/loss"] == pytest.approx(metrics[0]["validation/loss"], abs=1e-4)
    assert metrics[-1]["validation/loss"] < metrics[0]["validation/loss"] - 0.5


def test_score_equals_transformers_in_input_order(model_dir, tmp_path):
    noise(100, 70).save(tmp_path / "a.png")
    look = {
        "role": "user",
        "content": [{"type": "image", "image": str(tmp_path / "a.png")}, {"type": "text", "text": "?"}],
    }
    ask, reply = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
    conversations = [[look, reply, ask, reply], [ask], [ask, reply], [look, reply]]
    write_rows(tmp_path / "in.jsonl", [{"messages": messages} for messages in conversations])
    nemo_ext(
        "score",
        "tiny-grpo",
        "in.jsonl",
        "--out",
        "out.jsonl",
        f"model.path={model_dir}",
        "rollout.temperature=0.5",
        cwd=tmp_path,
    )

    processor = transformers.AutoProcessor.from_pretrained(model_dir)
    model = transformers.AutoModelForImageTextToText.from_pretrained(model_dir)
    for messages, line in zip(conversations, (tmp_path / "out.jsonl").read_text().splitlines(), strict=True):
        images = [PIL.Image.open(tmp_path / "a.png")] if look in messages else None
        inputs = processor(text=processor.apply_chat_template(messages), images=images, return_tensors="pt")
        ids, scored = inputs["input_ids"][0], json.loads(line)
        assert scored["token_ids"] == ids.tolist() and len(scored["logprobs"]) == len(ids)
        targets = [index for index, value in enumerate(scored["logprobs"]) if value is not None]
        assert processor.decode(ids[targets]) == "So.<|im_end|>" * messages.count(reply)
        expected = model(**inputs).logits[0].log_softmax(-1).detach()
        assert np.allclose(
            [scored["logprobs"][i] for i in targets], [expected[i - 1, ids[i]] for i in targets], atol=1e-4
        )


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_a_run_on_one_machine_stays_on_loopback_and_ctrl_c_leaves_no_process(runtime, model_dir, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": "?", "answer": "1"}] * 2)
    overrides = [f"model.path={model_dir}", f"data.train={rows}", "parallel.expert=2", "data.validation=null"]
    overrides += ["algorithm.prompts_per_step=2", "rewards=[nemo_ext.demo.rewards:arbitrary]"]
    overrides += [f"cluster.runtime={runtime}"]
    with Command("train", "tiny-grpo", *overrides, cwd=tmp_path, fresh=True) as run:
        run.wait_for("grpo 1/")
        sockets = [each for process in run.processes() for each in process.net_connections()]
        addresses = {ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end}
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) > 4
        assert all(address.is_loopback or address.ipv4_mapped.is_loopback for address in addresses), addresses
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in run.processes())
        run.process.send_signal(signal.SIGINT)
        assert "Traceback" not in run.finish(status=130, seconds=30)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train tiny-grop", "did you mean tiny-grpo"),
        ("train tiny-grpo train.lrr=1", "did you mean train.lr"),
        ("train tiny-grpo parallel.expert=3", "does not divide"),
        ("train tiny-sft data.train=gone.jsonl", "gone.jsonl does not exist"),
    ],
)
def test_a_mistake_exits_2_with_a_short_message_before_any_worker(arguments, message, tmp_path):
    output = nemo_ext(*arguments.split(), cwd=tmp_path, status=2)
    assert message in output and len(output.splitlines()) == 1


def test_a_command_leaves_the_processes_that_its_shell_started(tmp_path):
    script = f'sleep 600 > /dev/null & echo $! > pid; exec "{sys.executable}" -m nemo_ext recipes'
    subprocess.run(["bash", "-c", script], cwd=tmp_path, stdout=subprocess.DEVNULL, check=True)
    bystander = psutil.Process(int((tmp_path / "pid").read_text()))
    assert bystander.status() != psutil.STATUS_ZOMBIE
    bystander.kill()


def test_an_old_transformers_is_refused_with_the_version_needed(tmp_path):
    (tmp_path / "transformers-4.51.0.dist-info").mkdir()
    (tmp_path / "transformers-4.51.0.dist-info" / "METADATA").write_text("Name: transformers\nVersion: 4.51.0\n")
    output = nemo_ext("train", "tiny-sft", cwd=tmp_path, status=2, fresh=True)
    assert re.search(r"needs transformers>=5\.19,<5\.24, but .* has 4\.51\.0", output)


@pytest.mark.parametrize("argument", ["--help", "recipes"])
def test_help_and_listing_import_nothing_heavy(argument):
    command = [sys.executable, "-X", "importtime", "-m", "nemo_ext", argument]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "SFT" in result.stdout and not re.search(r"\| +(torch|ray|transformers)$", result.stderr, re.MULTILINE)
