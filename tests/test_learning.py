"""Runs that must learn, with one seed, and the benchmark that repeats them over many."""

import json
import os

import pytest

from benchmarks import learning, learning_controls
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.demo import fashion
from nemo_ext.demo.splits import write_split
from nemo_ext.run.monitor.metrics import read_metrics
from tests.support.command import REPOSITORY, nemo_ext
from tests.support.marks import ON_A_GPU

DEMO = """
import pathlib, sys
from nemo_ext.config.loading import load_recipe
from nemo_ext.commands.demo_assets import with_demo_assets
from nemo_ext.commands.train import train

common = "rollout.engine=transformers model.layers=local monitor.tensorboard=false".split() + sys.argv[1:]
for name, own in (("tiny-sft", ["run.dir=sft"]), ("tiny-grpo", ["run.dir=grpo", "model.path=sft/hf"])):
    train(with_demo_assets(load_recipe(name, common + own), pathlib.Path.cwd()))
sys.exit(sys.modules.get("ray") is not None)
"""


@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("", marks=pytest.mark.gpu_check),  # in fp32, since many CPUs have no instructions for bf16
        pytest.param("model.dtype=bfloat16 cluster.gpus_per_node=1", marks=ON_A_GPU),
    ],
)
def test_the_demo_learns_as_one_rank_without_ray(overrides, tmp_path):
    # The path is passed on, since a rehearsal hides the libraries that a bare GPU lacks through it.
    path = {"PYTHONPATH": f"{os.environ.get('PYTHONPATH', '')}:{REPOSITORY}"}
    nemo_ext(*overrides.split(), cwd=tmp_path, env=path, python=("-c", DEMO))
    first, *_, last = read_metrics(tmp_path / "grpo")
    print(f"accuracy from {first['validation/accuracy']:.2f} to {last['validation/accuracy']:.2f}")
    assert first["validation/accuracy"] < 0.4 and last["validation/accuracy"] > 0.9


def benchmark(*arguments, cwd):
    return nemo_ext(*arguments, "--seeds", "0", cwd=cwd, python=("-m", "benchmarks.learning"))


def test_dpo_without_an_sft_term_beats_shuffled_pairs_on_held_out_rows_and_the_benchmark_goes_on(tmp_path):
    assert load_recipe("tiny-dpo").algorithm.dpo_sft_coef == 0
    settings = ("dpo+run.steps=40", "dpo+run.steps=40+shuffled")
    first, both = benchmark(settings[0], cwd=tmp_path), benchmark(*settings, cwd=tmp_path)
    assert "sft 80/80" in first and "sft " not in both and both.count("dpo 40/40") == 1
    runs = [tmp_path / "runs/learning/runs" / name / "seed-0" for name in settings]
    learnt, control = (read_metrics(run)[-1]["validation/preference_accuracy"] for run in runs)
    assert learnt > 0.9 and control < 0.7
    assert f"| `{settings[0]}` | {learnt:.3f} |" in both and f"| `{settings[1]}` | {control:.3f} |" in both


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
    assert all(name in fashion.QUESTION for name in fashion.CLASSES)
