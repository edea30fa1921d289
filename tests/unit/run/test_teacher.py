"""The checks of a teacher before any worker starts, and its place in the plan."""

import shutil

import pytest

from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo.model import write_demo_model
from nemo_ext.run.setup import open_data, open_model
from tests.support.batches import noise, write_rows
from tests.support.models import recipe_for
from tests.support.thinking import TEMPLATE


def test_another_vocabulary_or_image_grid_is_refused_by_name(model, teacher, tmp_path):
    def opened(folder, *settings):
        return open_model(recipe_for(model.folder, f"teacher.path={folder}", *settings))[0]

    write_demo_model(tmp_path / "wordy", tokens=["<extra>"])
    with pytest.raises(UserError, match=r"another vocabulary .* such as '<extra>'"):
        opened(tmp_path / "wordy")
    write_demo_model(tmp_path / "older", family="qwen2_5_vl")
    with pytest.raises(UserError, match=r"another image grid .* 56 x 28 pixels, against .* 64 x 32"):
        opened(tmp_path / "older")
    with pytest.raises(UserError, match=r"for the teacher, .*teacher\.parallel\.expert"):
        opened(teacher.folder, "teacher.parallel.expert=2")
    with pytest.raises(UserError, match=r"teacher\.top_k=5000 is above"):
        opened(teacher.folder, "teacher.top_k=5000")

    write_demo_model(tmp_path / "blind", family="qwen3")
    noise(64, 64).save(tmp_path / "a.png")
    rows = [{"problem": "Words alone."}, {"problem": "<image>", "image": "a.png"}]
    dataset = open_data(str(write_rows(tmp_path / "rows.jsonl", rows)), opened(tmp_path / "blind"), model)
    dataset.usable(0)
    with pytest.raises(UserError, match="row 2: the row has images, and the teacher takes none"):
        dataset.usable(1)


def test_other_turn_marks_are_named_by_the_plan(model, tmp_path):
    def notes(name="config.json", change=str):
        policy = shutil.copytree(model.folder, tmp_path / "policy", dirs_exist_ok=True)
        (policy / name).write_text(change((policy / name).read_text()))
        recipe = load_recipe("tiny-distill", [f"model.path={policy}", f"teacher.path={model.folder}"])
        return " ".join(note for note in make_plan(recipe).notes if "teacher" in note)

    assert not notes()
    as_a_base = notes("tokenizer_config.json", lambda text: text.replace('token": "<|im_end', 'token": "<|endoftext'))
    assert "eos token is <|endoftext|>" in as_a_base and "ends a turn with <|im_end|>" in as_a_base
    assert "<think>" in notes("chat_template.jinja", lambda _: TEMPLATE.strip())
    with pytest.raises(UserError, match=r"ends a turn with <\|im_end\|> and the policy with <\|endoftext\|>"):
        notes("chat_template.jinja", lambda text: text.replace("<|im_end|>", "<|endoftext|>"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.name=distill", "need teacher.path"),
        ("teacher.top_k=4", "need teacher.path"),
        ("teacher.path=a algorithm.name=sft", "samples none"),
        ("teacher.path=a teacher.weight=0 algorithm.name=distill", "learns nothing"),
    ],
)
def test_keys_that_would_do_nothing_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        load_recipe("tiny-grpo", settings.split())


def test_the_plan_counts_the_teacher():
    plan = make_plan(load_recipe("qwen3-vl-30b-a3b-distill-geo3k"))
    assert plan.estimate.fits and plan.time.training.parts["teacher"] > 1
    assert plan.estimate.stages[0]["teach"]["teacher"] == pytest.approx(2 * 235.7e9 / 32, rel=0.15)
    assert plan.estimate.host["teacher"] > 2 * 235.7e9 / 4
    less_split = ["teacher.parallel.pipeline=1", "teacher.parallel.expert=2", "teacher.parallel.tensor=2"]
    verdict = make_plan(load_recipe("qwen3-vl-30b-a3b-distill-geo3k", less_split)).verdict()
    assert "to teach" in verdict and "split it further in teacher.parallel" in verdict
