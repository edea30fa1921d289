"""Runs that are killed, stopped, or lose a worker, end with the weights of one that was left alone."""

import json
import random
import re
import shutil
import signal
import time
from functools import cache

import psutil
import pytest

from nemo_ext.commands.train import Training
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import noise, write_rows
from tests.support.command import Command, nemo_ext, worker
from tests.support.models import assert_same_weights, roughen, weights_in
from tests.support.without_ray import quick_nemo_ext

STEPS = 24
on_each_runtime = pytest.mark.parametrize("runtime", ["cluster.runtime=local", "cluster.runtime=ray"])


@pytest.fixture(scope="module")
def overrides(model_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rows")
    for index in range(6):
        noise(64, 64, index).save(folder / f"{index}.png")
    rows = write_rows(folder / "rows.jsonl", [{"problem": "?", "images": [f"{index}.png"]} for index in range(6)])
    # Every second step ends an epoch.
    return (
        f"model.path={model_dir} data.train={rows} data.validation={rows} rewards=[nemo_ext.demo.rewards:arbitrary] "
        f"run.dir=run run.steps={STEPS} algorithm.prompts_per_step=3 algorithm.group_size=3 rollout.max_new_tokens=4 "
        "checkpoint.every=100 checkpoint.keep_last=1 train.profile_step=2"
    ).split()


@pytest.fixture(scope="module")
def unbroken(overrides, tmp_path_factory):
    @cache
    def of_length(steps):
        folder = tmp_path_factory.mktemp("unbroken")
        nemo_ext("train", "tiny-grpo", *overrides, f"run.steps={steps}", "checkpoint.every=12", cwd=folder)
        assert len(read_metrics(folder / "run")) == steps + 1
        return folder / "run"

    return of_length


def assert_same_run(run, unbroken):
    assert_same_weights(weights_in(run / "hf"), weights_in(unbroken / "hf"))
    ours, theirs = ([(line["step"], line.get("train/loss")) for line in read_metrics(each)] for each in (run, unbroken))
    assert ours == theirs


def test_sigkill_at_random_moments_changes_nothing(overrides, unbroken, tmp_path):
    kills, steps = 20, 40
    arguments = ("train", "tiny-grpo", *overrides, f"run.steps={steps}")
    chance, during_a_save = random.Random(kills), 0
    for kill in range(kills):
        with Command(*arguments, "checkpoint.every=1", cwd=tmp_path) as run:  # leaving it kills every process
            run.wait_for(chance.choice(["Engine:", "Saved", "Saved"]) if kill else "Saved")
            time.sleep(chance.uniform(0, 0.5))
            while kill % 2 and not list(tmp_path.glob("run/checkpoints/*.partial/tensors/*")):
                assert run.process.poll() is None, run.output
                time.sleep(0.002)
            run.process.kill()
        during_a_save += any(tmp_path.glob("run/checkpoints/*.partial"))
    assert during_a_save and "Resuming" in nemo_ext(*arguments, cwd=tmp_path)
    print(f"{during_a_save} of {kills} kills fell in a save")
    assert_same_run(tmp_path / "run", unbroken(steps))


@on_each_runtime
def test_a_run_outlives_a_dead_engine_a_dead_rank_and_a_stop_signal(runtime, overrides, unbroken, tmp_path):
    """The unbroken run is local, so Ray must also give the same weights."""
    arguments = ("train", "tiny-grpo", *overrides, "checkpoint.every=5")
    with Command(*arguments, runtime, cwd=tmp_path) as run:
        run.wait_for("grpo 2/")
        worker(run, "engine-0.log").kill()
        run.wait_for("Saved step 10")
        assert "Starting it again" in run.output and "Restarting" not in run.output
        worker(run, "trainer-rank-0.log").kill()
        run.wait_for("grpo 16/", after="Resuming")
        cause = "Ray says: .*exit" if runtime.endswith("ray") else "it was killed"
        assert re.search(f"trainer rank 0 failed: its process died.*{cause}", run.output)
        assert re.search(
            r"Restarting.*Resuming from \S+step-0+10",
            run.output,
            re.S,
        )
        run.process.send_signal(signal.SIGTERM)
        assert re.search(r"after saving step (1[6-9]|2\d)", run.finish(status=75, seconds=30))
    nemo_ext(*arguments, cwd=tmp_path)
    assert_same_run(tmp_path / "run", unbroken(STEPS))


def test_with_rollouts_in_flight_a_run_resumes_exactly(overrides, tmp_path):
    arguments = ("train", "tiny-overlap", *overrides, "run.steps=6", "checkpoint.every=3", "checkpoint.keep_last=9")
    arguments += ("train.lr=1e-2", "rollout.replay_routes=true")
    quick_nemo_ext(*arguments, cwd=tmp_path)
    expected, (_, first, *later) = weights_in(tmp_path / "run" / "hf"), read_metrics(tmp_path / "run")
    assert first["train/staleness"] == 0 and first["train/importance_weight"] == pytest.approx(1, abs=1e-4)
    assert all(line["train/staleness"] == 1 and line["train/logprob_gap"] > 1e-3 for line in later)
    for folder in ("hf", "checkpoints/step-000006"):
        shutil.rmtree(tmp_path / "run" / folder)
    assert "step-000003" in quick_nemo_ext(*arguments, cwd=tmp_path)
    assert_same_weights(weights_in(tmp_path / "run" / "hf"), expected)
    assert [line["train/reward"] for line in read_metrics(tmp_path / "run")[2:]] == [x["train/reward"] for x in later]


def test_an_overlapped_run_outlives_a_dead_engine_and_a_dead_rank(overrides, tmp_path):
    with Command("train", "tiny-overlap", *overrides, "parallel.expert=2", "checkpoint.every=4", cwd=tmp_path) as run:
        for step, log in ((2, "engine-0.log"), (10, "trainer-rank-1.log")):
            run.wait_for(f"grpo {step}/")
            worker(run, log).kill()
        output = run.finish()
    assert "Starting it again" in output and "Restarting" in output and "Traceback" not in output
    assert [line["train/staleness"] for line in read_metrics(tmp_path / "run")[-20:]] == [1] * 20


def test_spo_resumes_exactly(overrides, tmp_path):
    arguments = (
        "train",
        "tiny-spo",
        *overrides,
        "train.decay=constant",
        "checkpoint.every=4",
        "checkpoint.keep_last=9",
        "run.steps=8",
    )
    quick_nemo_ext(*arguments, cwd=tmp_path)
    expected, metrics = weights_in(tmp_path / "run" / "hf"), read_metrics(tmp_path / "run")
    assert metrics[1]["spo/drift"] == 0 < metrics[-1]["spo/drift"] and metrics[-1]["spo/prompts_seen"] == 6
    for later in ("hf", "checkpoints/step-000008"):
        shutil.rmtree(tmp_path / "run" / later)
    assert "step-000004" in quick_nemo_ext(*arguments, cwd=tmp_path)
    assert_same_weights(weights_in(tmp_path / "run" / "hf"), expected)


@pytest.mark.parametrize(
    ("moment", "runtime"),
    [("importing", "local"), ("starting Ray", "ray"), ("starting workers", "ray"), ("starting workers", "local")],
)
def test_a_stop_signal_during_start_up_exits_75_and_leaves_no_process(moment, runtime, overrides, tmp_path):
    with Command("train", "tiny-grpo", *overrides, f"cluster.runtime={runtime}", cwd=tmp_path, fresh=True) as run:
        has_come = {
            "importing": lambda: any("torch" in each.path for each in psutil.Process(run.process.pid).memory_maps()),
            "starting Ray": lambda: len(run.processes()) > 1,
            "starting workers": (tmp_path / "run/logs/trainer-rank-0.log").exists,
        }[moment]
        while not has_come():
            assert run.process.poll() is None, run.output
            time.sleep(0.05)
        run.process.send_signal(signal.SIGTERM)
        assert "nothing new to save" in run.finish(status=75, seconds=120) and "Traceback" not in run.output


def test_a_stop_signal_just_before_a_rank_dies_exits_75(model_dir, tmp_path):
    with Command("train", "tiny-sft", f"model.path={model_dir}", "run.steps=9999", cwd=tmp_path) as run:
        run.wait_for("sft 1/")
        rank = worker(run, "trainer-rank-0.log")
        rank.suspend()
        run.process.send_signal(signal.SIGTERM)
        rank.kill()
        assert "without saving" in run.finish(status=75, seconds=60) and "Restarting" not in run.output


@on_each_runtime
def test_a_stuck_rank_is_named_and_every_stack_is_dumped(runtime, model_dir, tmp_path):
    settings = (
        "parallel.expert=2 run.dir=run run.steps=9999 checkpoint.every=0 faults.timeout_minutes=0.2 faults.restarts=0"
    )
    with Command("train", "tiny-sft", f"model.path={model_dir}", runtime, *settings.split(), cwd=tmp_path) as run:
        run.wait_for("sft 2/")
        worker(run, "trainer-rank-1.log").suspend()
        output = run.finish(status=1, seconds=30)
    assert "trainer rank 1 does not respond" in output
    assert (tmp_path / "run/logs/ray/raylet.out").exists() == runtime.endswith("ray")
    waiting = "trainer rank 0" in output.splitlines()[-1]  # unless its call was one that needs no other rank
    assert not waiting or "most recent call first" in (tmp_path / "run/logs/trainer-rank-0.log").read_text()


def test_a_changed_model_or_dataset_is_refused_by_name(overrides, unbroken, model_dir, caplog, tmp_path):
    def resume(*changes):
        return Training(load_recipe("tiny-grpo", [*overrides, f"run.dir={unbroken(STEPS)}", *changes]))

    moved = shutil.copytree(model_dir, tmp_path / "model")
    caplog.set_level("INFO", "nemo_ext")
    resume(f"model.path={moved}", "train.lr=1e-5").run()
    assert "has finished" in caplog.text
    roughen(moved)
    with pytest.raises(UserError, match=r"the model at model\.path changed"):
        resume(f"model.path={moved}")
    with pytest.raises(UserError, match=r"the dataset at data\.train changed"):
        resume(f"data.train={write_rows(tmp_path / 'other.jsonl', [{'problem': '?'}])}")


def test_export_equals_the_runs_own_and_memory_and_a_profile_are_recorded(unbroken, tmp_path):
    run = unbroken(STEPS)
    nemo_ext("export", run, "out", cwd=tmp_path)
    assert_same_weights(weights_in(tmp_path / "out"), weights_in(run / "hf"))
    assert {path.name for path in (tmp_path / "out").iterdir()} == {path.name for path in (run / "hf").iterdir()}
    assert all(read_metrics(run)[12][f"memory/{phase}_gb"] > 0.1 for phase in ("update", "refit", "save", "driver"))
    assert json.loads((run / "profiles" / "update-1-rank-0.json").read_text())["traceEvents"]
