"""The table and the controls of `benchmarks.learning`."""

import json

import pytest

from benchmarks import learning, learning_controls
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo.splits import write_split
from tests.support.batches import write_rows


def test_the_table_gives_the_standard_error_and_leaves_out_what_is_unfinished(tmp_path):
    setting = learning.Setting.named("grpo+stale")
    for seed, (accuracy, steps) in enumerate([(1.0, 30), (0.95, 50), (0.75, None)]):
        setting.folder(tmp_path, seed).mkdir(parents=True)
        result = {"accuracy": accuracy, "steps_to_goal": steps, "staleness": 3.5}
        (setting.folder(tmp_path, seed) / "result.json").write_text(json.dumps(result))
    *_, line = learning.table([setting, learning.Setting.named("spo")], tmp_path, range(4)).splitlines()
    assert line == "| `grpo+stale` | 0.900 ± 0.076 | 1.00 0.95 0.75 - | 2 of 3 | 40 | 3.5 |"
    with pytest.raises(UserError, match="fast is not a change"):
        learning.Setting.named("grpo+fast")


def test_the_alarms_of_each_finished_run_are_listed(tmp_path):
    setting = learning.Setting.named("grpo")
    for seed, reward in enumerate([1, 0, 0]):
        setting.folder(tmp_path, seed).mkdir(parents=True)
        lines = [{"step": step, "train/reward": reward, "train/varied_groups": 0} for step in range(1, 9)]
        write_rows(setting.folder(tmp_path, seed) / "metrics.jsonl", lines)
        if seed < 2:
            (setting.folder(tmp_path, seed) / "result.json").touch()
    expected = ["- `grpo`, seed 1: rewards_flat, since step 5", "Alarms in 2 runs: 1"]
    assert learning.alarm_lines([setting], tmp_path, range(3)) == expected


def test_the_controls_take_the_signal_out_of_the_training_rows_alone(tmp_path):
    recipe = load_recipe("tiny-grpo").changed("data", train=str(write_split(tmp_path, "validation", 0)))

    def rows(recipe):
        with open(recipe.data.train) as file:
            return [json.loads(line) for line in file]

    blank = learning_controls.with_blank_images(recipe, tmp_path / "blank")
    shuffled = learning_controls.with_shuffled_labels(recipe, tmp_path / "shuffled")
    assert len({row["images"][0] for row in rows(blank)}) == 1 and blank.data.validation == recipe.data.validation
    kept = [one["answer"] == other["answer"] for one, other in zip(rows(recipe), rows(shuffled), strict=True)]
    assert sum(kept) / len(kept) == pytest.approx(1 / 6, abs=0.08)
