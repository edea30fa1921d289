"""Dashboards, the report, and the statistics of an evaluation."""

import itertools
import json
import threading
from contextlib import contextmanager

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_ext.algorithms.statistics import pass_at, wilson_interval
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.run.monitor import dashboards
from nemo_ext.run.monitor.report import write_report
from nemo_ext.run.monitor.snapshots import Snapshots
from tests.support.batches import answered, noise, prompt, write_rows
from tests.support.browser import dom_of, needs_chromium
from tests.support.models import recipe_for

MARKUP = "<script>document.body.remove()</script><img src=x>"


def record(run, recipe, steps, value):
    with dashboards.dashboards(run, recipe) as listeners:
        for step, listen in itertools.product(steps, listeners):
            listen(step, {"train/reward": value})


def test_steps_that_are_run_again_replace_their_first_versions_in_tensorboard(model_dir, tmp_path):
    record(tmp_path, recipe_for(model_dir), range(5), 0)
    (first,) = (tmp_path / "tensorboard").iterdir()
    first.rename(first.with_name("events.out.tfevents.0"))  # files are read in the order of their names
    record(tmp_path, recipe_for(model_dir), range(3, 6), 1)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/reward")
    assert [(event.step, event.value) for event in events] == [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1), (5, 1)]


def test_wandb_gets_the_metrics_while_tensorboard_cannot_write(model_dir, tmp_path, monkeypatch, caplog):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path}.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    (tmp_path / "tensorboard").write_text("in the way")
    record(tmp_path, recipe_for(model_dir, "monitor.wandb_project=test"), range(3), 0.4375)
    pytest.importorskip("wandb").teardown()
    (log,) = tmp_path.glob(f"wandb/offline-*/run-{(tmp_path / 'wandb-id').read_text()}.wandb")
    assert log.read_bytes().count(b"0.4375") >= 3
    assert "TensorBoard stopped" in caplog.text and "Biases" not in caplog.text


def test_a_dashboard_that_hangs_holds_up_nothing(monkeypatch, caplog):
    release = threading.Event()

    @contextmanager
    def stuck(first_step):
        yield lambda step, metrics: release.wait()

    monkeypatch.setattr(dashboards, "_CLOSING_SECONDS", 0.1)
    with dashboards.background_listener("Stuck", stuck) as listen:
        listen(1, {})
        listen(2, {})
    release.set()
    assert "Stuck did not finish" in caplog.text


@pytest.fixture
def run(model, tmp_path):
    question = prompt(model, "<image>" + MARKUP, noise(64, 64))
    answers = [answered(question, model.chat.tokenizer.encode(text)) for text in (MARKUP, "plain")]
    recipe = recipe_for(model.folder)
    snapshots = Snapshots(tmp_path, recipe.monitor, recipe.run.steps, model.chat.tokenizer)
    for step in (1, 2, 10, 20):
        snapshots.take(
            step,
            [TrajectoryGroup(MARKUP, answers, [0, 1], [np.array(-0.707), np.array(0.707)])],
            np.arange(16).reshape(4, 4),
        )
    snapshots.rewind(15)
    common = {"timing/train/total_step_time": 2, "timing/train/generation": 1.5, f"validation/accuracy/{MARKUP}": 1}
    write_rows(tmp_path / "metrics.jsonl", [{"step": s, "train/reward": s or None} | common for s in range(3000)])
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3000, "train/rew')
    return tmp_path


def test_the_report_of_a_long_run_in_progress(run):
    page = write_report(run).read_text()
    assert "2999 steps" in page and "generation 1.5 s (75%)" in page and "+0.71" in page
    assert "Step 10<" in page and "Step 1<" in page and "Step 20<" not in page and "Step 2<" not in page
    assert "<script" not in page and "://" not in page and len(page) < 100_000


@needs_chromium
def test_a_browser_shows_markup_from_the_model_as_text(run):
    dom = dom_of(write_report(run))
    assert '<span class="sampled">&lt;script&gt;document.body.remove()' in dom and dom.count("<img") == 2


def test_what_the_report_cannot_read_is_named(run):
    with pytest.raises(UserError, match="not a run folder"):
        write_report(run / "snapshots")
    path = run / "snapshots" / "step-000010.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 2}))
    with pytest.raises(UserError, match=r"step-000010\.json is damaged, or from a later release"):
        write_report(run)


def test_the_interval_is_wilsons():
    # Newcombe (1998), Statistics in Medicine 17, table I.
    assert wilson_interval(81 / 263, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)


def test_pass_at_k_is_the_mean_over_all_subsets():
    right = np.random.default_rng(0).random((9, 6)) < 0.3
    for k in (1, 3, 6):
        subsets = [right[:, chosen].any(1) for chosen in itertools.combinations(range(6), k)]
        assert pass_at(k, right) == pytest.approx(np.mean(subsets))
