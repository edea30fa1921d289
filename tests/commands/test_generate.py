"""`nemo-ext generate`, and training on what it writes."""

import json

import datasets
import numpy as np
import pytest

from nemo_ext.commands.generating.output import Output
from nemo_ext.core.errors import UserError
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.run.setup import open_data
from tests.support.batches import noise, write_rows
from tests.support.command import REPOSITORY
from tests.support.episodes import make_it_say
from tests.support.models import recipe_for
from tests.support.without_ray import quick_nemo_ext

CALL = '<tool_call>{"name": "image_zoom_in_tool", "arguments": {"bbox_2d": [0, 0, 500, 1000]}}</tool_call>'
SAYINGS = ["<answer>7</answer>", "<image><answer>8</answer>", CALL]
DYING = """
import os, signal
from pathlib import Path

def reward(response, row):
    if row["id"] in (9, 22) and not (mark := Path(f"killed-{row['id']}")).exists():
        while Path("out.jsonl").read_text().count("\\n") < row["id"] // 4 * 4 * 3:
            pass
        mark.touch()
        os.kill(os.getppid(), signal.SIGKILL)
    return len(response)
"""


@pytest.fixture(scope="module")
def speaker(tmp_path_factory):
    """It says one of the sayings, with equal chance."""
    folder = tmp_path_factory.mktemp("speaker")
    write_demo_model(folder, tokens=SAYINGS)
    model = Pretrained(folder)
    newline, *ids = (model.chat.tokenizer.encode(text)[0] for text in ("\n", *SAYINGS))
    make_it_say(model, {newline: ids} | {index: [model.chat.end_of_turn_id] for index in ids})
    return model


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def generate(speaker, file, *settings, cwd, out="out.jsonl", status=0):
    arguments = ["tiny-grpo", file, "--out", out, f"model.path={speaker.folder}", "algorithm.prompts_per_step=4"]
    return quick_nemo_ext("generate", *arguments, *settings, cwd=cwd, status=status)


def test_killed_and_restarted_it_writes_every_row_once_and_the_output_trains(speaker, tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    noise(64, 64).save(tmp_path / "a.png")
    rows = [{"id": number, "problem": f"<image>{number}?", "images": ["a.png"], "answer": "7"} for number in range(30)]
    rows[27]["problem"] += "zq" * 5000
    write_rows(tmp_path / "rows.jsonl", rows)
    settings = ["--samples", "3", "rewards=[dying.py:reward]"]
    for written in (24, 60):
        generate(speaker, "rows.jsonl", *settings, cwd=tmp_path, status=-9)
        assert len(lines_of(tmp_path / "out.jsonl")) == written
        with (tmp_path / "out.jsonl").open("a") as file:
            file.write('{"whole": "but not yet counted"}\n{"half a li')
    assert "1 rows could not be used" in generate(speaker, "rows.jsonl", *settings, cwd=tmp_path)
    lines = lines_of(tmp_path / "out.jsonl")
    expected = [(number, sample) for number in range(30) for sample in range(3) if number != 27]
    assert [(line["id"], line["generated"]["sample"]) for line in lines] == expected
    assert all(line["reward"] == len(line["response"]) for line in lines)
    assert "already complete" in generate(speaker, "rows.jsonl", *settings, cwd=tmp_path)
    generate(speaker, "rows.jsonl", *settings, cwd=tmp_path, out="at-once.jsonl")
    assert lines_of(tmp_path / "at-once.jsonl") == lines == lines_of(tmp_path / "out.jsonl")

    training = f"model.path={speaker.folder} data.train=out.jsonl data.validation=null run.steps=1 run.dir=run"
    assert "warning" not in quick_nemo_ext("train", "tiny-sft", *training.split(), cwd=tmp_path)
    assert read_metrics(tmp_path / "run")[-1]["train/loss"] == pytest.approx(np.log(3) / 2, abs=0.05)


def test_the_right_episodes_are_kept_with_their_pictures_and_train_on_the_ids_that_were_sampled(speaker, tmp_path):
    rows = [{"ask": "<image>Which?", "images": [noise(128, 64, seed)], "label": "7"} for seed in range(3)]
    datasets.Dataset.from_list(rows).to_parquet(tmp_path / "rows.parquet")
    settings = ["data.columns.prompt=ask", "data.prompt_template={question} Look.", "data.system_prompt=Be brief."]
    settings += ["tools.use=[zoom]", "tools.max_turns=2", "rollout.max_new_tokens=60"]
    generate(speaker, "rows.parquet", *settings, "--keep", "right", "--samples", "12", cwd=tmp_path, out="o/out.jsonl")
    lines = lines_of(tmp_path / "o/out.jsonl")
    assert {line["response"] for line in lines} == {SAYINGS[0]} and {len(line["messages"]) for line in lines} == {3, 5}

    recipe = recipe_for(speaker.folder, *settings)
    prompts = open_data(str(tmp_path / "rows.parquet"), recipe, speaker).first_examples()
    anew = open_data(str(tmp_path / "o/out.jsonl"), recipe, speaker).first_examples()
    assert {each.tokens.token_ids.tobytes() for each in anew} == {prompts[0].tokens.token_ids.tobytes()}
    for own in ([*settings, "algorithm.name=sft"], ["algorithm.name=sft", "data.system_prompt=Other."]):
        dataset = open_data(str(tmp_path / "o/out.jsonl"), recipe_for(speaker.folder, *own), speaker)
        for line, example in zip(lines, dataset.first_examples(), strict=True):
            prompt, tokens = prompts[int(line["generated"]["row"].split()[-1]) - 1].tokens, example.tokens
            assert tokens.token_ids[: len(prompt)].tolist() == prompt.token_ids.tolist()
            zooms = len(line["messages"]) == 5
            said = f"{CALL}<|im_end|>" * zooms + f"{SAYINGS[0]}<|im_end|>"
            assert speaker.chat.tokenizer.decode(tokens.token_ids[tokens.is_target]) == said
            assert tokens.images[0].image.key == prompt.images[0].image.key and len(tokens.images) == 1 + zooms
            assert any("system_prompt is not applied" in each for each in example.sample.warnings) == (len(own) == 2)


def test_prompts_of_middling_difficulty_are_kept_as_they_were(speaker, tmp_path):
    (tmp_path / "in").mkdir()
    noise(64, 64).save(tmp_path / "in/a.png")
    questions = [{"problem": "<image>?", "images": ["a.png"]}, {"problem": "<img>a.png</img>?"}]
    rows = [question | {"answer": answer, "extra_info": {"a": [1]}} for question in questions for answer in "79"]
    write_rows(tmp_path / "in/rows.jsonl", rows)
    bounds = ["--keep", "prompts", "--min-accuracy", "0.05", "--max-accuracy", "0.9", "--samples", "24"]
    bounds.append("rewards=[format, {function: exact_match, sources: [sevens, unseen]}]")
    assert "applies to the source rows," in generate(speaker, "in/rows.jsonl", *bounds, cwd=tmp_path, status=2)
    bounds += ["--source", "sevens"]
    generate(speaker, "in/rows.jsonl", *bounds, cwd=tmp_path)
    recipe = recipe_for(speaker.folder)
    kept = open_data(str(tmp_path / "out.jsonl"), recipe, speaker).first_examples()
    given = open_data(str(tmp_path / "in/rows.jsonl"), recipe, speaker).first_examples()
    for one, other in zip(kept, given[::2], strict=True):
        assert one.tokens.token_ids.tolist() == other.tokens.token_ids.tolist() and not one.sample.warnings
        assert one.sample.answer == "7" and one.sample.row["extra_info"] == {"a": [1]}
    assert "what is kept changed" in generate(speaker, "in/rows.jsonl", *bounds[2:], cwd=tmp_path, status=2)


def test_an_agents_conversation_is_written_as_it_was_sent(speaker, tmp_path):
    noise(64, 64).save(tmp_path / "a.png")
    write_rows(tmp_path / "rows.jsonl", [{"problem": "<image>?", "images": ["a.png"], "answer": "7"}])
    agent = f"rollout.agent={REPOSITORY}/nemo_ext/demo/agent.py:zooming"
    generate(speaker, "rows.jsonl", agent, "--samples", "12", cwd=tmp_path)
    examples = open_data(
        str(tmp_path / "out.jsonl"), recipe_for(speaker.folder, base="tiny-sft"), speaker
    ).first_examples()
    trained = {speaker.chat.tokenizer.decode(each.tokens.token_ids[each.tokens.is_target]) for each in examples}
    assert {text.split("<|im_end|>")[0] for text in trained} == set(SAYINGS) and len(examples) == 12
    assert {len(each.tokens.images) for each in examples} == {1, 2}


def test_it_stops_where_rewards_fail_or_do_not_say_what_is_right_and_can_go_on(speaker, tmp_path):
    (tmp_path / "mine.py").write_text("def reward(row): return 10 / (row['id'] < 4)")
    write_rows(tmp_path / "rows.jsonl", [{"id": number, "problem": "?"} for number in range(13)])
    settings = ["rewards=[mine.py:reward]", "--samples", "2"]
    assert "outside 0 to 1" in generate(speaker, "rows.jsonl", *settings, "--keep", "right", cwd=tmp_path, status=2)
    assert "ZeroDivisionError" in generate(speaker, "rows.jsonl", *settings, cwd=tmp_path, status=2)
    generate(speaker, "rows.jsonl", *settings, "faults.reward_failures=1", cwd=tmp_path)
    assert [line["reward"] for line in lines_of(tmp_path / "out.jsonl")] == [10] * 8 + [None] * 18


def test_no_other_file_is_touched_and_no_two_commands_share_one(tmp_path):
    (mine := tmp_path / "mine.jsonl").write_text("precious\n")
    with pytest.raises(UserError, match="is not this command's output"), Output(mine, {}):
        pass
    assert mine.read_text() == "precious\n"
    with Output(out := tmp_path / "out.jsonl", {}) as output:
        output.progress.rows = 1
        output.append([{"a": 1}])
        with pytest.raises(UserError, match="another command is writing"), Output(out, {}):
            pass
    out.write_text("{")
    with pytest.raises(UserError, match="has lost lines"), Output(out, {}):
        pass
