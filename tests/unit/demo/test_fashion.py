"""The Fashion-MNIST task: its reward and its splits."""

import json

import pytest

from nemo_ext.core.errors import UserError
from nemo_ext.demo import fashion
from nemo_ext.demo.splits import write_split


@pytest.mark.parametrize(
    ("response", "answer", "score"),
    [
        (" Sandals.", "sandal", 1),
        ("It is a t shirt", "T-shirt", 1),
        ("Boots", "ankle boot", 1),
        ("<answer>coat</answer>", "shirt", 0),
        ("T-shirt.", "shirt", 0),
        ("Shirt.", "T-shirt", 0),
        ("coat or dress", "coat", 0),
        ("", "bag", 0),
    ],
)
def test_the_fashion_reward_pays_for_the_class_and_not_for_its_form(response, answer, score):
    assert fashion.names_the_class(response, answer) == score


def test_the_fashion_splits_are_balanced_and_a_missing_dataset_is_named(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(UserError, match="apt-get install dataset-fashion-mnist"):
        patch.setenv(fashion.FOLDER_VARIABLE, str(tmp_path))
        write_split(tmp_path, "fashion-train", 0)
    if not fashion.dataset_folder().is_dir():
        pytest.skip("needs third-party files: apt-get install dataset-fashion-mnist")
    rows = [json.loads(line) for line in write_split(tmp_path, "fashion-validation", 0).read_text().splitlines()]
    assert [row["answer"] for row in rows] == [*fashion.CLASSES] * 20
    assert rows[9]["images"] == ["0.png"]  # the test set is known to begin with an ankle boot
    assert all(f" {name}" in fashion.QUESTION for name in fashion.CLASSES)  # the space tells shirt from T-shirt
