"""A run that must learn from the order of a video's frames."""

import json

from nemo_ext.demo.splits import write_split
from tests.support.command import nemo_ext
from tests.support.learning import train_to_the_end


def test_the_tiny_task_is_learnt_from_the_order_of_the_frames(tmp_path):
    learnt = train_to_the_end("tiny-video", cwd=tmp_path)
    assert abs(learnt.before - 0.5) < 0.1 and learnt.after > 0.9
    shuffled = f"data.validation={write_split(tmp_path, 'fades-shuffled', 0)}"
    output = nemo_ext("eval", "tiny-video", "model.path=run/hf", shuffled, "--json", cwd=tmp_path)
    assert abs(json.loads(output[output.index("{") :])["accuracy"] - 0.5) < 0.1
