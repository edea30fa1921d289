"""Whole runs above staleness 0, and the tools' pool in workers of its own."""

import json
import re
import shutil
import signal

import numpy as np
import pytest

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from tests.released.runs import RUNS
from tests.support.batches import noise, write_rows
from tests.support.command import Command, nemo_ext, worker
from tests.support.episodes import make_it_say
from tests.support.released import unpack_released_files
from tests.support.without_ray import quick_nemo_ext

ROWS = 60
USER_CODE = """
import os

class Turning:
    def reset(self, row, images):
        self._picture = images[0]

    def step(self, text):
        self._picture = self._picture.rotate(90, expand=True)
        open("processes", "a").write(f"{os.readlink('/proc/self/fd/1')}\\n")
        return self._picture, 0, False
"""


@pytest.fixture
def overrides(model_dir, tmp_path):
    noise(96, 64).save(tmp_path / "a.png")
    write_rows(tmp_path / "rows.jsonl", [{"problem": f"{index}?", "images": ["a.png"]} for index in range(ROWS)])
    return (
        f"model.path={model_dir} data.train=rows.jsonl data.validation=rows.jsonl validation.max_rows=2 run.dir=run "
        "rewards=[nemo_ext.demo.rewards:arbitrary] data.shuffle=false run.steps=8 algorithm.prompts_per_step=2 "
        "algorithm.group_size=2 rollout.max_new_tokens=6 rollout.max_staleness=2 rollout.placement=separate "
        "rollout.save=true rollout.replay_routes=true train.lr=1e-2 checkpoint.every=4 checkpoint.keep_last=9"
    ).split()


@pytest.fixture
def with_environment(overrides, tmp_path):
    write_demo_model(tmp_path / "model")
    model = Pretrained(tmp_path / "model")
    make_it_say(model, {model.chat.tokenizer.encode("\n")[0]: [50, 51], 50: [model.chat.end_of_turn_id]})
    (tmp_path / "mine.py").write_text(USER_CODE)
    settings = "model.path=model tools.environment=mine.py:Turning tools.spread=true tools.max_turns=2 run.steps=24"
    settings += " rollout.max_new_tokens=60 tools.max_turn_tokens=4 train.lr=1e-3"
    return [*overrides, *settings.split()]


def saved_groups(run):
    return [
        [json.loads(line) for line in path.read_text().splitlines()] for path in sorted(run.glob("rollouts/step-*"))
    ]


def assert_each_row_once_within_the_bound(run, steps):
    groups, lines = saved_groups(run), read_metrics(run)[1:]
    rows = [int(re.search(r"\d+$", group["sample"])[0]) for batch in groups for group in batch]
    assert sorted(rows) == list(range(1, 2 * steps + 1))
    for line, batch in zip(lines, groups, strict=True):
        versions = [each["weight_versions"] for group in batch for each in group["trajectories"]]
        assert line["train/staleness_max"] == line["step"] - 1 - min(map(min, versions)) <= 2
        assert 0 <= line["performance/engine_fill"] <= 1
    assert any(line["train/staleness"] and line["train/logprob_gap"] > 1e-3 for line in lines)
    assert any(line["train/importance_weight"] != 1 and "train/outside_trust_region" in line for line in lines)


def test_a_run_resumes_with_what_was_in_flight_and_its_rollouts_replay(overrides, tmp_path):
    run = tmp_path / "run"
    quick_nemo_ext("train", "tiny-grpo", *overrides, cwd=tmp_path)
    assert_each_row_once_within_the_bound(run, 8)
    before = saved_groups(run)
    for later in ("hf", "checkpoints/step-000008"):
        shutil.rmtree(run / later)
    assert "step-000004" in quick_nemo_ext("train", "tiny-grpo", *overrides, cwd=tmp_path)
    assert_each_row_once_within_the_bound(run, 8)
    again = {group["sample"]: group for batch in saved_groups(run) for group in batch}
    for first in before[4]:
        for one, other in zip(first["trajectories"], again[first["sample"]]["trajectories"], strict=True):
            stored = np.count_nonzero(np.array(one["weight_versions"]) < 4)
            assert one["logprobs"][:stored] == other["logprobs"][:stored]
    replay = ("run.dir=again", "data.trajectories=run/rollouts", "data.validation=null")
    quick_nemo_ext("train", "tiny-grpo", *overrides, *replay, cwd=tmp_path)
    assert read_metrics(tmp_path / "again")[1]["train/loss"] == read_metrics(run)[1]["train/loss"]


def test_a_bad_row_that_is_read_ahead_stops_the_run_only_at_its_own_step(overrides, tmp_path):
    rows = [{"problem": f"{index}?", "images": ["a.png"]} for index in range(ROWS)]
    (tmp_path / "broken.png").write_text("no picture")
    write_rows(tmp_path / "rows.jsonl", [*rows[:11], rows[11] | {"images": ["broken.png"]}, *rows[12:]])
    assert "row 12" in quick_nemo_ext("train", "tiny-grpo", *overrides, cwd=tmp_path, status=2)
    assert (tmp_path / "run/checkpoints/step-000005").exists()
    write_rows(tmp_path / "rows.jsonl", rows)
    quick_nemo_ext("train", "tiny-grpo", *overrides, cwd=tmp_path)
    assert_each_row_once_within_the_bound(tmp_path / "run", 8)


def test_a_released_checkpoint_with_a_batch_in_flight_goes_on_with_staleness(tmp_path):
    run = unpack_released_files(tmp_path, "92c99d8") / "in-flight"
    released = read_metrics(run)
    shutil.rmtree(run / "hf")
    quick_nemo_ext("train", *RUNS["in-flight"], "rollout.max_staleness=2", "run.steps=7", cwd=tmp_path)
    lines = read_metrics(run)
    assert lines[3]["train/loss"] == pytest.approx(released[3]["train/loss"], abs=1e-5)
    assert len(lines) == 8 and max(line["train/staleness_max"] for line in lines[3:]) <= 2


@pytest.mark.parametrize("runtime", ["local", "ray"])
def test_a_spread_environment_outlives_a_dead_replica_and_a_stop(runtime, with_environment, tmp_path):
    with_environment.append(f"cluster.runtime={runtime}")
    arguments = ("train", "tiny-grpo", *with_environment, "rollout.replicas=2")
    with Command(*arguments, cwd=tmp_path) as run:
        run.wait_for("grpo 2/")
        worker(run, "engine-0.log").kill()
        run.wait_for("Starting it again")
        run.process.send_signal(signal.SIGTERM)
        output = run.finish(status=75)
    assert "Restarting" not in output and "Traceback" not in output
    quick_nemo_ext(*arguments, cwd=tmp_path)
    assert_each_row_once_within_the_bound(tmp_path / "run", 24)
    assert (tmp_path / "processes").read_text().splitlines()[0].endswith("tool-worker-0.log")
    assert any(
        len(each["images"]) == 2 for group in saved_groups(tmp_path / "run")[0] for each in group["trajectories"]
    )


def test_a_dead_tool_worker_restarts_the_run_and_is_not_blamed_on_the_replica(with_environment, tmp_path):
    with Command("train", "tiny-grpo", *with_environment, cwd=tmp_path) as run:
        run.wait_for("grpo 5/")
        worker(run, "tool-worker-0.log").kill()
        output = run.finish()
    assert re.search("tool worker.*Restarting from the last checkpoint", output) and "Starting it again" not in output
    assert_each_row_once_within_the_bound(tmp_path / "run", 24)


ON_GPUS = "model.dtype=bfloat16 rollout.replay_routes=true rollout.gpu_memory=0.3 cluster.gpus_per_node"


@pytest.mark.needs("vllm")
@pytest.mark.parametrize(
    "placement",
    [
        "colocated",
        "separate",
        pytest.param(f"colocated {ON_GPUS}=1", marks=pytest.mark.gpu),
        pytest.param(f"separate rollout.gpus=1 {ON_GPUS}=2", marks=pytest.mark.gpu(2)),
    ],
)
def test_vllm_changes_weights_in_mid_answer(placement, overrides, tmp_path):
    settings = f"rollout.engine=vllm rollout.replay_routes=false rollout.max_sequences=3 rollout.placement={placement}"
    settings += " rollout.max_new_tokens=400 data.max_tokens=64"
    nemo_ext("train", "tiny-grpo", *overrides, *settings.split(), cwd=tmp_path)
    assert_each_row_once_within_the_bound(tmp_path / "run", 8)
    answers = [each for batch in saved_groups(tmp_path / "run") for group in batch for each in group["trajectories"]]
    assert any(len(set(each["weight_versions"])) > 1 for each in answers)
