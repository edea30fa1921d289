"""Whole runs with tools."""

import itertools
import json

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.tiny import write_tiny_model
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.monitor.report import write_report
from tests.support.batches import noise, write_rows
from tests.support.command import Command, nemo_ext
from tests.support.episodes import action, make_it_say
from tests.support.tool_server import REPLIES, FakeToolServer

POINT = action("point", image="img_1", param="the peak")


def test_qwen2_vl_trains_on_openthinkimg_episodes(tmp_path):
    turns = [action("Zoom", image="img_1", param="[10, 10, 80, 45]"), action("Terminate", ans="7")]
    turns.append(action("DrawHorizontalLineByY", image="img_1", param="y=28.5"))
    write_demo_model(tmp_path / "model", tokens=turns, family="qwen2_vl")
    config = json.loads((tmp_path / "model/config.json").read_text())
    (tmp_path / "model/config.json").write_text(json.dumps(config | {"tie_word_embeddings": False}))
    write_tiny_model(tmp_path / "untied", like=tmp_path / "model")
    model = Pretrained(tmp_path / "untied")
    newline, *ids = (model.chat.tokenizer.encode(text)[0] for text in ("\n", *turns))
    make_it_say(model, {newline: ids} | {index: [model.chat.end_of_turn_id] for index in ids})
    noise(800, 557).save(tmp_path / "chart.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"image_path": "chart.png", "question": "Peak?", "label": "7"}])
    settings = (
        f"model.path=untied data.train={rows} data.validation=null data.max_pixels=200000 run.dir=run run.steps=2 "
        "tools.dialect=openthinkimg tools.use=[zoom,horizontal_line] tools.max_turns=3 rollout.max_new_tokens=900 "
        "algorithm.group_size=8 algorithm.prompts_per_step=2 train.lr=1e-5"
    )
    nemo_ext("train", "tiny-grpo", *settings.split(), cwd=tmp_path)
    for step in read_metrics(tmp_path / "run")[1:]:
        assert step["train/turns"] > 1.5 and step["train/tools/Zoom/calls"] > step["train/tools/Zoom/failures"] == 0
        assert step["train/grad_norm"] > 0 and step["train/token_mult_prob_error"] < 1.0001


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
    for kind, least in (("exception", 6), ("outage", 9)):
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
