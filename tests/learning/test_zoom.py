"""Runs that must learn where to zoom, with the built-in tool and with users' agents."""

import re

import pytest
from safetensors.torch import save_file

from nemo_ext.models.pretrained import Pretrained
from tests.support.agent_runs import LANGCHAIN
from tests.support.command import nemo_ext
from tests.support.learning import train_to_the_end
from tests.support.models import weights_in


@pytest.mark.parametrize("agent", ["nemo_ext.demo.agent:zooming", LANGCHAIN], ids=["openai", "langchain"])
def test_an_unchanged_agent_learns_the_zoom_task(agent, warmed_up, tmp_path):
    overrides = (warmed_up("tiny-agent"), f"rollout.agent={agent}")
    learnt = train_to_the_end("tiny-agent", *overrides, cwd=tmp_path)
    assert learnt.before < 0.6 and learnt.after > 0.9


def interval_without_tools(checkpoint, cwd):
    """Returns the 95% interval of a checkpoint's accuracy when it has to answer at once.

    It is kept from opening a tool call, which would score nothing whatever it could see.
    """
    nemo_ext("export", checkpoint, "model", cwd=cwd)
    (opening,) = Pretrained(cwd / "model").chat.tokenizer.encode('<tool_call>{"name": "')
    weights = weights_in(cwd / "model")
    weights["lm_head.weight"][opening] = 0
    for file in (cwd / "model").glob("*.safetensors*"):
        file.unlink()
    save_file(weights, cwd / "model" / "model.safetensors")
    output = nemo_ext("eval", "tiny-tools", "model.path=model", "--no-tools", cwd=cwd)
    return map(float, re.search(r"interval (\S+) to (\S+)\)", output).groups())


def test_tiny_tools_learns_where_to_zoom_and_cannot_answer_without(tmp_path):
    learnt = train_to_the_end("tiny-tools", cwd=tmp_path)
    assert learnt.after > max(0.9, learnt.before + 0.2)
    low, high = interval_without_tools("run", tmp_path)
    assert low < 0.25 < high
