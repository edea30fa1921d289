"""A policy whose episodes fail must learn to avoid that, from the rule for failures alone."""

import numpy as np

from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.batches import write_rows
from tests.support.without_ray import quick_nemo_ext


def test_an_agent_that_loops_until_the_reply_limit_learns_to_stop(model_dir, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": f"Task {number}"} for number in range(8)])
    settings = (
        f"model.path={model_dir} data.train={rows} data.validation=null run.dir=run run.steps=24 checkpoint.every=0 "
        "rollout.agent=tests.support.unruly:asking_until_done rollout.agent_max_replies=3 rollout.max_new_tokens=1 "
        "algorithm.prompts_per_step=2 algorithm.group_size=16 train.lr=1e-2 train.decay=constant train.warmup_steps=0"
    )
    quick_nemo_ext("train", "tiny-agent", *settings.split(), cwd=tmp_path)
    steps = read_metrics(tmp_path / "run")[1:]
    looped = [step["train/policy_failure_rate"] for step in steps]
    # Every episode that ends gets the same reward, so only the failed ones can have given a gradient.
    assert looped[0] > 0.5 and np.mean(looped[-3:]) < 0.1 and not any(step["train/reward_failures"] for step in steps)
