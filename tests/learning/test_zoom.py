"""Runs that must learn where to zoom, with the built-in tool and with users' agents."""

import re

import pytest

from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.agent_runs import LANGCHAIN
from tests.support.command import nemo_ext


@pytest.mark.slow
@pytest.mark.parametrize("agent", ["nemo_ext.demo.agent:zooming", LANGCHAIN], ids=["openai", "langchain"])
def test_an_unchanged_agent_learns_the_zoom_task(agent, warmed_up, tmp_path):
    overrides = (warmed_up("tiny-agent"), f"rollout.agent={agent}", "run.dir=run")
    nemo_ext("train", "tiny-agent", *overrides, cwd=tmp_path, seconds=2400)
    accuracies = [
        step["validation/accuracy"] for step in read_metrics(tmp_path / "run") if "validation/accuracy" in step
    ]
    print(accuracies)
    assert accuracies[0] < 0.6 and accuracies[-1] > 0.9


@pytest.mark.slow
def test_tiny_tools_learns_where_to_zoom_and_cannot_answer_without(tmp_path):
    nemo_ext("train", "tiny-tools", cwd=tmp_path, seconds=2400)
    first, *_, last = read_metrics(tmp_path / "runs" / "tiny-tools")
    assert last["validation/accuracy"] > max(0.9, first["validation/accuracy"] + 0.2)
    output = nemo_ext("eval", "tiny-tools", "--checkpoint", "runs/tiny-tools", "--no-tools", cwd=tmp_path)
    low, high = map(float, re.search(r"interval (\S+) to (\S+)\)", output).groups())
    assert low < 0.25 < high
