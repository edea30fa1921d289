"""Whole runs whose reward asks a model."""

from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.judge_server import JudgeServer
from tests.support.resuming import SHORT, SMALL, assert_resumes_exactly
from tests.support.without_ray import quick_nemo_ext


def judged_run(server, model_dir, **options):
    settings = {"base_url": server.url} | options
    return [
        "tiny-judge",
        f"model.path={model_dir}",
        *(f"rewards.0.options.{key}={value}" for key, value in settings.items()),
    ]


def test_the_tiny_recipe_survives_faults_and_resumes_exactly(model_dir, tmp_path):
    faults = {2: "slow", 4: "garbled", 7: 429, 9: "declined", 12: "dropped"}
    with JudgeServer(lambda number, _: faults.get(number)) as server:
        steps = assert_resumes_exactly(*judged_run(server, model_dir, timeout=1), cwd=tmp_path)
    assert all(step["train/reward_failures"] == 0 for step in steps) and steps[0]["train/reward/judge/retries"] > 0
    assert server.requests[-1]["messages"][1]["content"][0]["type"] == "image_url"


def test_a_run_that_is_ahead_saves_and_stops_when_the_judge_stays_down(model_dir, tmp_path):
    ahead = ["rollout.max_staleness=1", "rollout.placement=separate", "run.steps=20", "checkpoint.every=100"]
    ahead.append("faults.outage_seconds=1")
    with JudgeServer(lambda number, _: 503 if number > 12 else None) as server:
        name, *settings = judged_run(server, model_dir, retries=1)
        output = quick_nemo_ext(
            "train", name, *SHORT.split(), *SMALL.split(), *settings, *ahead, cwd=tmp_path, status=2
        )
    assert f"the judge at {server.url}" in output and "Traceback" not in output
    assert read_metrics(tmp_path / "run")[-1]["train/staleness_max"] == 1
    assert list((tmp_path / "run/checkpoints").glob("step-*"))
