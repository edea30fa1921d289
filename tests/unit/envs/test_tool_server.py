"""The client for OpenThinkIMG's tool server."""

import asyncio
import base64
import threading
import time

import numpy as np
import pytest
from PIL import Image

from nemo_ext.config.tools import Tools
from nemo_ext.core.errors import UserError
from nemo_ext.data.image_files import decode_image
from nemo_ext.envs.tools.toolbox import Toolbox
from nemo_ext.system.coroutines import all_of
from tests.support.batches import noise
from tests.support.episodes import Turns, action
from tests.support.tool_server import DROP, REPLIES, FakeToolServer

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
    shown = sum(isinstance(part, Image.Image) for part in result.observations[0])
    assert result.calls[0].failure == failure and result.observations[0][shown].startswith("OBSERVATION:")
    assert shown == (0 if failure else max(pictures, 1))
    attempts = 3 if name in ("status 503", "dropped") else 1
    assert len(server.bodies) == attempts and server.bodies[0]["param"] == "the peak"
    assert np.array_equal(decode_image(base64.b64decode(server.bodies[0]["image"])), noise(40, 30))


def test_a_tool_gets_the_newest_image_and_answers_in_openthinkimgs_words(tmp_path):
    with FakeToolServer(tmp_path / "address.json", lambda: {"text": "at 3, 4"}) as server:
        ((picture, text),) = Turns(**settings(server.url)).step(POINT, noise(40, 30), noise(20, 20, 1)).observations
    assert np.array_equal(decode_image(base64.b64decode(server.bodies[0]["image"])), noise(20, 20, 1))
    assert np.array_equal(picture, noise(20, 20, 1))
    request = "Please summarize the model outputs and answer my first question."
    assert text == f"OBSERVATION:\npoint model outputs: at 3, 4\n{request}"


def test_a_dropped_connection_is_retried_and_a_missing_worker_named(tmp_path):
    with FakeToolServer(tmp_path / "address.json", iter([DROP, {"text": "there"}]).__next__) as server:
        assert "outputs: there" in call(server.address_file).observations[0][1]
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
