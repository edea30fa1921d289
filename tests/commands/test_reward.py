"""`nemo-ext reward`."""

import json

from tests.support.batches import write_rows
from tests.support.command import nemo_ext


def test_the_command_writes_a_line_for_each_line_and_keeps_other_files(tmp_path):
    rows = [{"response": "<answer>red</answer>", "answer": "red"}, {"response": "red"}, {"response": "", "answer": "a"}]
    write_rows(tmp_path / "in.jsonl", rows)
    arguments = ("reward", "tiny-grpo", "in.jsonl", "--out", "out.jsonl")
    output = nemo_ext(*arguments, cwd=tmp_path, python=("-X", "importtime", "-m", "nemo_ext"))
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [line["reward"] for line in lines] == [1.1, None, 0] and lines[0]["scores"] == {
        "exact_match": 1,
        "format": 1,
    }
    assert "row 2: the reward exact_match needs an answer" in output and " torch\n" not in output
    nemo_ext(*arguments, cwd=tmp_path)
    (tmp_path / "out.jsonl").write_text("my notes")
    assert "not this command's output" in nemo_ext(*arguments, cwd=tmp_path, status=2)
    assert (tmp_path / "out.jsonl").read_text() == "my notes"
