"""Whole runs with a user's own loss and advantage."""

import pytest

from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.command import nemo_ext
from tests.support.resuming import SHORT, SMALL, assert_resumes_exactly
from tests.support.without_ray import quick_nemo_ext

ARBITRARY = "rewards=[nemo_ext.demo.rewards:arbitrary]"


def test_the_tiny_recipe_resumes_exactly_and_runs_ahead(model_dir, tmp_path):
    steps = assert_resumes_exactly("tiny-own-loss", f"model.path={model_dir}", ARBITRARY, cwd=tmp_path)
    assert all(step["train/gate"] == pytest.approx(1) for step in steps)
    settings = [f"model.path={model_dir}", ARBITRARY, *SHORT.split(), *SMALL.split(), "rollout.max_staleness=2"]
    quick_nemo_ext("train", "tiny-own-loss", *settings, "run.dir=ahead", "rollout.placement=separate", cwd=tmp_path)
    last = read_metrics(tmp_path / "ahead")[-1]
    assert last["train/staleness_max"] > 0 and last["train/importance_weight"] != 1 and last["train/grad_norm"] > 0


def test_a_rehearsal_puts_a_gradient_through_a_loss_beside_the_recipe_and_says_so(tmp_path):
    (tmp_path / "helper.py").write_text("SCALE = 2\n")
    (tmp_path / "mine.py").write_text(
        "from helper import SCALE\n"
        "def loss(logprobs, advantages): return -SCALE * advantages * logprobs\n"
        "def advantage(rewards, scores, row): return rewards - scores['exact_match'].mean() * ('answer' in row)\n"
    )
    output = nemo_ext(
        "rehearse", "tiny-grpo", "algorithm.loss=mine.py:loss", "algorithm.advantage=mine.py:advantage", cwd=tmp_path
    )
    assert "went through your loss mine.py:loss" in output and "an arbitrary one is added" in output
