"""A run that must learn from the order of a video's frames."""

import json

import pytest

from nemo_ext.demo.splits import write_split
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.command import nemo_ext


@pytest.mark.slow
def test_the_tiny_task_is_learnt_from_the_order_of_the_frames(tmp_path):
    nemo_ext("train", "tiny-video", "run.dir=run", cwd=tmp_path)
    first, *_, last = (
        step["validation/accuracy"] for step in read_metrics(tmp_path / "run") if "validation/accuracy" in step
    )
    shuffled = write_split(tmp_path, "fades-shuffled", 0)
    output = nemo_ext("eval", "tiny-video", "model.path=run/hf", f"data.validation={shuffled}", "--json", cwd=tmp_path)
    print(first, last, output)
    assert abs(first - 0.5) < 0.1 and last > 0.9
    assert abs(json.loads(output[output.index("{") :])["accuracy"] - 0.5) < 0.1
