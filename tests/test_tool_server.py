"""The client for OpenThinkIMG's tool server, alone and in a run that is then reported and evaluated."""

import asyncio
import base64
import itertools
import json
import threading
import time

import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_ext.config.tools import Tools
from nemo_ext.core.errors import UserError
from nemo_ext.data.image_files import decode_image
from nemo_ext.demo.model import write_demo_model
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.monitor.report import write_report
from nemo_ext.system.coroutines import all_of
from tests.support.batches import noise
from tests.support.command import Command, nemo_ext
from tests.support.episodes import Turns, make_it_say
from tests.support.tool_server import DROP, REPLIES, FakeToolServer
from tests.test_tools import action

POINT = action("point", image="img_1", param="the peak")


def settings(server, tools=("Point",)):
    return {"dialect": "openthinkimg", "server": str(server), "server_tools": tools, "timeout": 3, "server_reply_mb": 1}


def toolbox(*args):
    return Toolbox(Tools(**settings(*args)))


def call(server):
    return Turns(**settings(server)).step(POINT, noise(40, 30))


@pytest.mark.parametrize("name", REPLIES)
def test_each_kind_of_reply(name, tmp_path):
    reply, failure, pictures = REPLIES[name]
    with FakeToolServer(tmp_path / "address.json", lambda: reply) as server:
        result = call(server.url)
    assert result.calls[0].failure == failure and result.observations[0][0] == "OBSERVATION:"
    assert sum(isinstance(part, Image.Image) for part in result.observations[0]) == pictures
    assert 1 <= len(server.bodies) <= 3 and server.bodies[0]["param"] == "the peak"
    assert np.array_equal(decode_image(base64.b64decode(server.bodies[0]["image"])), noise(40, 30))


def test_a_dropped_connection_is_retried_and_a_missing_worker_named(tmp_path):
    with FakeToolServer(tmp_path / "address.json", iter([DROP, {"text": "there"}]).__next__) as server:
        assert call(server.address_file).observations == [["OBSERVATION:", "\nthere"]]
        server.has_worker = False
        assert "no worker offers Point" in call(server.url).observations[0][1]


def test_a_worker_gets_few_calls_at_a_time_and_the_wait_for_a_slot_is_not_timed(tmp_path):
    serving, waiting, most = threading.Lock(), [], []

    def one_at_a_time():
        waiting.append(None)
        most.append(len(waiting))
        with serving:
            time.sleep(0.06)  # all of them together take longer than the time-out
            waiting.pop()
        return {"text": "there"}

    with FakeToolServer(tmp_path / "address.json", one_at_a_time) as server:
        tools = Turns(**settings(server.url))
        reactions = asyncio.run(all_of(tools.reacting(POINT, noise(40, 30)) for _ in range(64)))
    assert max(most) == 2 and [result.calls[0].failure for result in reactions] == [None] * 64


def test_a_server_that_lacks_a_tool_or_is_down_is_refused_at_the_start(tmp_path):
    with FakeToolServer(tmp_path / "address.json", dict) as server, pytest.raises(UserError, match="no OCR; it offers"):
        toolbox(server.url, ["OCR"]).check()
    with pytest.raises(UserError, match=r"cannot use tools\.server.*did not answer"):
        toolbox(server.url).check()


@pytest.mark.slow
def test_training_counts_odd_replies_a_hang_and_a_restart_and_goes_on(tmp_path):
    turns = [POINT, action("Terminate", ans="red"), action("Terminate", ans="<script>alert(1)</script>")]
    write_demo_model(tmp_path / "model", tokens=turns)
    model = Pretrained(tmp_path / "model")
    newline, *ids = (model.chat.tokenizer.encode(text)[0] for text in ("\n", *turns))
    make_it_say(model, {newline: ids} | {index: [model.chat.end_of_turn_id] for index in ids})
    odd = (reply for reply, *_ in REPLIES.values() for _ in range(1 if isinstance(reply, dict | bytes) else 3))
    replies = itertools.chain(list(odd), itertools.repeat(REPLIES["one image"][0]))
    server = FakeToolServer(tmp_path / "address.json", replies.__next__)
    overrides = ["model.path=model", "run.dir=run", "run.steps=8", "train.lr=1e-6", "validation.max_rows=20"]
    overrides += ["algorithm.prompts_per_step=3", "algorithm.group_size=8", "rollout.max_new_tokens=400"]
    overrides += ["tools.dialect=openthinkimg", "tools.server=address.json", "tools.server_tools=[Point]"]
    overrides += ["tools.timeout=2", "tools.server_retries=0", "tools.server_reply_mb=1", "tools.describe=false"]
    overrides += ["rollout.replicas=2", "rollout.replay_routes=true", "monitor.snapshot_every=1", "validation.every=99"]
    overrides += ["rewards=[exact_match,nemo_ext.demo.rewards:arbitrary]"]
    with Command("train", "tiny-grpo", *overrides, cwd=tmp_path) as run:
        with server:
            run.wait_for("grpo 3/")
            assert "Where a step" in write_report(tmp_path / "run").read_text()  # of a run in progress
            assert next(replies) is REPLIES["one image"][0]
        stopped_at = len(read_metrics(tmp_path / "run"))
        run.wait_for(f"grpo {stopped_at + 1}/")
        with server:  # on another port
            run.finish()
            sampled = ["validation.samples=4", "validation.temperature=1", "--checkpoint", "run", "--json"]
            output = nemo_ext("eval", "tiny-grpo", *overrides, *sampled, cwd=tmp_path)

    first, *steps = read_metrics(tmp_path / "run")
    before = [first, *steps[: stopped_at - 1]]
    for kind, least in (("exception", 12), ("timeout", 3)):
        assert sum(value for line in before for key, value in line.items() if key.endswith(f"/{kind}")) >= least
    down, last = steps[stopped_at], steps[-1]
    assert down["train/tools/Point/failures"] == down["train/tools/Point/calls"] > 0
    assert last["step"] == 8 and last["train/tools/Point/failures"] < last["train/tools/Point/calls"]
    assert all(step["train/grad_norm"] > 0 and step["train/token_mult_prob_error"] < 1.0001 for step in steps)

    page = write_report(tmp_path / "run").read_text()
    assert "&lt;script&gt;alert(1)&lt;/script&gt;" in page and "<script" not in page
    board = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload().Scalars("train/reward")
    assert [event.value for event in board] == pytest.approx([step["train/reward"] for step in steps])

    result = json.loads(output[output.index("{\n") :])
    answers = [json.loads(line) for line in (tmp_path / result["answers"]).read_text().splitlines()]
    right = np.array([line["response"] == line["answer"] for line in answers]).reshape(20, 4)
    assert result["weights"].endswith("step-000008") and result["interval"][0] < result["accuracy"] == right.mean() > 0
    assert result["pass_at"]["4"] == pytest.approx(right.any(1).mean()) and any(
        len(a["tool_calls"]) > 1 for a in answers
    )
