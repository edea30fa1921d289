"""Runs that train a user's agent."""

from dataclasses import replace

from tests.support.agent_runs import AGENTS, saved_groups
from tests.support.batches import write_rows
from tests.support.reference import Reference, worst_gap
from tests.support.resuming import assert_resumes_exactly
from tests.support.without_ray import quick_nemo_ext


def test_a_run_trains_every_branch_on_the_samplers_ids_and_routes_and_resumes_exactly(model, tmp_path):
    settings = (
        f"model.path={model.folder} rollout.agent={AGENTS}:wandering rollout.replay_routes=true rollout.save=true"
    )
    steps = assert_resumes_exactly("tiny-agent", *settings.split(), "algorithm.prompts_per_step=2", cwd=tmp_path)
    assert all(step["train/token_mult_prob_error"] < 1.0001 and step["train/turns"] == 6 for step in steps)
    assert steps[0]["train/agent/branches"] > 4 and steps[0]["train/computed_tokens"] < steps[0]["train/tokens"] / 2
    group, _ = saved_groups(tmp_path / "run", model)
    assert len(group.indices_by_episode()) == 3 < len(group.trajectories)
    trajectories = [replace(each, routes=None) for each in group.trajectories]
    assert worst_gap(Reference(model.folder), trajectories, model.banned_ids, temperature=1) < 1e-4


def test_a_run_whose_agent_always_fails_stops_and_says_why(model_dir, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": "?", "how": "raises"}])
    settings = f"model.path={model_dir} rollout.agent={AGENTS}:faulty data.train={rows} data.validation=null"
    small = "algorithm.prompts_per_step=1 algorithm.group_size=2"
    output = quick_nemo_ext("train", "tiny-agent", *settings.split(), *small.split(), cwd=tmp_path, status=2)
    assert "the agent failed on" in output and "KeyError: 'no such thing'" in output and "in _misbehave" in output
