"""Reading saved rollouts as text."""

from dataclasses import replace

import numpy as np
import pytest

from nemo_ext.commands.read_rollouts import Part, Selection, as_text, read_rollouts
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import Completion, TrajectoryGroup
from nemo_ext.rollout.saved_rollouts import rollout_file, save_rollouts
from tests.support.batches import answered, noise, prompt
from tests.support.released import RELEASES, unpack_released_files

CLEARS_THE_SCREEN = "red\x1b[2J"


@pytest.fixture
def run(model, tmp_path):
    encode, question = model.chat.tokenizer.encode, prompt(model, "<image>Which colour?", noise(64, 64))
    ids = np.array(encode("blue"))
    with_a_tool = answered(question, encode("zoom")).followed_by_ids(np.array(encode("a crop")))
    with_a_tool = with_a_tool.extended(Completion(ids, np.zeros(len(ids), np.float32), False, 0))
    answers = [with_a_tool, replace(answered(question, encode(CLEARS_THE_SCREEN)), truncated=True)]
    scores = {"exact_match": [1.0, 0.0], "format": [1.0, np.nan]}
    for step, source in ((1, "shapes"), (2, "charts")):
        group = TrajectoryGroup("row 1", answers, [1.1, 0.0], [np.array(1.0), np.array(-1.0)], scores=scores)
        save_rollouts(rollout_file(tmp_path, step), [replace(group, source=source, answer="blue")])
    (tmp_path / "hf").symlink_to(model.folder)
    return tmp_path


def test_an_answer_is_shown_with_its_prompt_true_answer_scores_and_observations(run):
    first, _ = answers = list(read_rollouts(rollout_file(run, 2), Selection()))
    assert first.parts == [Part(True, "zoom"), Part(False, "a crop"), Part(True, "blue")]
    (picture,) = (run / "rollouts/images").iterdir()
    assert f"[{picture}]<|image_pad|>*4<|vision_end|>Which colour?" in first.prompt
    assert list(as_text(iter(answers))) == [
        "=== Step 2, row 1, from charts",
        first.prompt.rstrip(),
        "--- True answer: blue",
        "--- Reward 1.1 (exact_match 1, format 1), advantage +1.00",
        *("zoom", "    | a crop", "blue"),
        "--- Reward 0 (exact_match 0), advantage -1.00, cut off",
        r"red\x1b[2J",
        "",
    ]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        (Selection(step=2), [(2, 1.1), (2, 0)]),
        (Selection(source="shapes", cut_off=False), [(1, 1.1)]),
        (Selection(cut_off=True), [(1, 0), (2, 0)]),
        (Selection(max_reward=0), [(1, 0), (2, 0)]),
        (Selection(min_reward=1.1), [(1, 1.1), (2, 1.1)]),
    ],
)
def test_selecting(run, selection, expected):
    assert [(each.step, each.reward) for each in read_rollouts(run, selection)] == expected


def test_mistakes_are_named(run):
    def refuses(message, path=run, **selection):
        with pytest.raises(UserError, match=message):
            list(read_rollouts(path, Selection(**selection)))

    refuses("rollout.save=true", run / "hf")
    refuses("its steps go from 1 to 2", step=3)
    refuses("their sources are charts, shapes", source="chart")
    rollout_file(run, 2).write_text('{"format_version": 2')
    refuses(r"line 1 of \S+step-000002.jsonl is damaged")
    (run / "hf").unlink()
    refuses("--model")


@pytest.mark.parametrize("release", RELEASES)
def test_the_rollouts_of_a_release_can_be_read(release, tmp_path):
    first = next(read_rollouts(unpack_released_files(tmp_path, release) / "lora", Selection()))
    assert "What is this?" in first.prompt and first.parts[0].sampled and first.true_answer is None
