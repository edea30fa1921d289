"""Branching a run, and comparing runs and checkpoints."""

import json
import re
import shutil

import numpy as np
import pytest

from nemo_ext.algorithms.statistics import paired_interval
from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo.model import write_demo_model
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.monitor.comparison import compare
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.monitor.report import write_comparison
from tests.support.batches import noise, write_rows
from tests.support.browser import dom_of, needs_chromium
from tests.support.models import assert_same_weights, weights_in
from tests.support.without_ray import quick_nemo_ext

MARKUP = "<script>document.body.remove()</script>"
BRANCH = ["run.dir=second", "run.start_from=first/checkpoints/step-000001", "algorithm.name=gspo", "model.lora.rank=2"]
BRANCH += ["algorithm.kl_coef=0.1", "run.seed=5", f"description={MARKUP}"]


@pytest.fixture(scope="module")
def runs(model_dir, tmp_path_factory):
    """A run of two steps, and another that starts from its first."""
    folder = tmp_path_factory.mktemp("runs")
    for seed in range(6):
        noise(64, 64, seed).save(folder / f"{seed}.png")
    rows = [{"problem": f"<image>{MARKUP} {seed}", "images": [f"{seed}.png"]} for seed in range(6)]
    write_rows(folder / "rows.jsonl", rows)
    write_rows(folder / "fewer.jsonl", rows[3:])
    recipe = {
        "defaults": ["tiny-grpo"],
        "run": {"steps": 2, "dir": "first"},
        "model": {"path": str(model_dir)},
        "data": {"train": "rows.jsonl", "validation": "rows.jsonl"},
        "rewards": ["nemo_ext.demo.rewards:arbitrary"],
        "algorithm": {"prompts_per_step": 2, "group_size": 3},
        "train": {"lr": 0.01, "warmup_steps": 0},
        "validation": {"every": 1},
        "checkpoint": {"every": 1},
    }
    (folder / "mine.yaml").write_text(json.dumps(recipe))
    quick_nemo_ext("train", "mine.yaml", cwd=folder)
    quick_nemo_ext("train", "mine.yaml", *BRANCH, "data.validation=fewer.jsonl", cwd=folder)
    return folder


def test_a_run_starts_from_a_checkpoint_as_from_its_export_and_outlives_it(runs, tmp_path):
    export_checkpoint(runs / "first/checkpoints/step-000001", tmp_path / "export")
    plain = ["run.start_from=null", f"model.path={tmp_path}/export", f"run.dir={tmp_path}/plain"]
    quick_nemo_ext("train", "mine.yaml", *BRANCH, *plain, cwd=runs)
    assert_same_weights(weights_in(runs / "second/hf"), weights_in(tmp_path / "plain/hf"))
    start, first_step, _ = read_metrics(runs / "second")
    assert start["step"] == 0 and first_step["train/kl_penalty"] == 0 < first_step["train/grad_norm"]

    moved = shutil.copytree(runs, tmp_path / "moved", ignore=shutil.ignore_patterns("first"))
    assert "Resuming from" in quick_nemo_ext("train", "mine.yaml", *BRANCH, "run.steps=3", cwd=moved)


def test_a_start_that_cannot_be_is_named_by_the_plan(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(runs)
    write_demo_model(tmp_path / "dense", family="qwen3_vl")
    for settings, message in {
        "run.dir=second run.start_from=first": "began with run.start_from=first/checkpoints/step-000001",
        "run.start_from=second": "already holds a run",
        "run.dir=third run.start_from=first/hf": "give it as model.path",
        "run.dir=third run.start_from=nowhere": "neither a checkpoint nor a run",
        f"run.dir=third run.start_from=first model.path={tmp_path}/dense": "not a checkpoint of a model like",
    }.items():
        with pytest.raises(UserError, match=message):
            make_plan(load_recipe("mine.yaml", settings.split()))


def test_eval_compares_checkpoints_on_each_file_row_by_row(runs, tmp_path):
    chosen = "--baseline --checkpoint first/checkpoints/step-000001 --checkpoint second"
    files = f"--data rows.jsonl --data fewer.jsonl --out {tmp_path} --json"
    output = quick_nemo_ext("eval", "mine.yaml", *chosen.split(), *files.split(), cwd=runs)
    result = json.loads(output[output.index("{\n") :])
    assert [(each["data"], each["rows"]) for each in result["results"]] == [("rows.jsonl", 6)] * 3 + [
        ("fewer.jsonl", 3)
    ] * 3
    validated = [step["validation/accuracy"] for step in read_metrics(runs / "first")]
    assert [each["accuracy"] for each in result["results"][:2]] == pytest.approx(validated[:2])
    assert result["results"][-1]["accuracy"] == pytest.approx(read_metrics(runs / "second")[-1]["validation/accuracy"])

    def scores(each):
        with open(each["answers"]) as file:
            return np.array([json.loads(line)["scores"]["arbitrary"] for line in file])

    gains, found = scores(result["results"][1]) - scores(result["results"][0]), result["differences"][0]
    assert gains.any() and found["difference"] == pytest.approx(gains.mean())
    assert (found["better"], found["worse"]) == ((gains > 0).sum(), (gains < 0).sum())
    assert found["interval"] == pytest.approx(paired_interval(gains)) and len(result["differences"]) == 4


def test_a_comparison_has_both_curves_the_keys_that_differ_and_the_rows_in_common(runs):
    page = compare([runs / "first", runs / "second"])
    assert [curve.name for curve in page["charts"][0].curves] == ["first", "second"]
    assert page["differences"]["algorithm.name"] == ["grpo", "gspo"] and not {"run.dir", "train.lr"} & {
        *page["differences"]
    }
    assert len(page["rows"]) == 3 and all(row.has_one_prompt for row in page["rows"])
    rewards = [row.groups[1].answers[0].reward for row in page["rows"]]
    assert np.mean(rewards) == pytest.approx(read_metrics(runs / "second")[-1]["validation/reward"])
    with pytest.raises(UserError, match="named twice"):
        write_comparison([runs / "first", runs / "second/../first"])


@needs_chromium
def test_a_browser_shows_the_comparison_with_markup_as_text(runs):
    assert "comparison.html" in quick_nemo_ext("report", "first", "second", cwd=runs)
    dom = dom_of(runs / "first/comparison.html")
    assert dom.count("&lt;script&gt;document.body.remove()") == 4 and dom.count("<img") == 3
    assert len(re.findall(r"(first|second), step 2: reward", dom)) == 6 and "<polyline" in dom
