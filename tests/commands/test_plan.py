"""`nemo-ext plan`: its proposals, and its times in a run's report."""

import json

import pytest

from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.monitor.report import write_report
from tests.support.command import nemo_ext
from tests.support.recipes import SMALL
from tests.support.without_ray import quick_nemo_ext


def test_the_235b_does_not_fit_one_node_and_each_proposal_does(tmp_path):
    arguments = ["qwen3-vl-235b-a22b-grpo-geo3k", "cluster.nodes=1", "parallel.pipeline=1"]
    plan = json.loads(nemo_ext("plan", *arguments, "--json", cwd=tmp_path))
    assert plan["fits"] is False and plan["proposals"]
    assert all(make_plan(load_recipe(arguments[0], arguments[1:] + more)).estimate.fits for more in plan["proposals"])


def test_the_command_suggests_a_better_split_that_fits_and_is_as_fast_as_it_says(tmp_path):
    overrides = ["rollout.gpus=8", "algorithm.prompts_per_step=128"]
    output = quick_nemo_ext("plan", f"{SMALL}-async-4n", *overrides, "--json", cwd=tmp_path)
    plan = json.loads(output[output.index("{") :])
    assert list(plan["step_seconds"]) == ["generation", "policy_training", "weight_sync"] and plan["assumptions"]
    best = plan["faster"][0]
    better = make_plan(load_recipe(f"{SMALL}-async-4n", overrides + best["overrides"]))
    assert better.estimate.fits and any(each.startswith("rollout.gpus=") for each in best["overrides"])
    assert better.time.seconds == pytest.approx(best["step_seconds"])
    assert best["trained_tokens_per_sec_per_gpu"] > plan["trained_tokens_per_sec_per_gpu"] and best["staleness"] > 0
    assert better.time.seconds < 0.95 * sum(plan["step_seconds"].values())


def test_a_finished_runs_report_has_the_planned_times_beside_the_measured(model_dir, tmp_path):
    settings = f"model.path={model_dir} run.dir=run run.steps=1 data.validation=null algorithm.prompts_per_step=2"
    quick_nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path)
    step = read_metrics(tmp_path / "run")[-1]
    trained = step["train/answer_tokens"] * 2 * load_recipe("tiny-grpo").algorithm.group_size
    assert step["performance/trained_tokens"] == pytest.approx(trained)
    speed = trained / step["timing/train/total_step_time"]
    assert step["performance/trained_tokens_per_sec_per_gpu"] == pytest.approx(speed)
    page = write_report(tmp_path / "run").read_text()
    assert "<th>Planned</th>" in page and "<td>policy training</td>" in page and "measured rates" in page
