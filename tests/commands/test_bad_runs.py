"""Runs that would go wrong quietly: each stops, says why, and loses nothing."""

import json
import os
import pickle
import re
import resource
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch

from nemo_ext import Learner, RunError
from nemo_ext.commands.plan import make_plan
from nemo_ext.commands.train import Training
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.rollout.recorded import GroupReader, RecordedGroups
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.checkpoints.integrity import verified_state
from nemo_ext.run.checkpoints.store import list_checkpoints, step_of
from nemo_ext.run.monitor.alarms.watch import read_alarms
from nemo_ext.run.monitor.metrics import read_metrics
from nemo_ext.trainer.divergence import DivergenceTracker
from tests.released.runs import COMMON
from tests.support.batches import write_rows
from tests.support.models import assert_same_weights, weights_in
from tests.support.released import unpack_released_files
from tests.support.without_ray import command_line, quick_nemo_ext, run_program

REWARDS = """
import os, signal, threading, zlib

def varied(response):
    return zlib.crc32(response.encode()) % 2

def flat_on_odd_rows(response, row):
    return 0 if int(row["images"][0][0]) % 2 else zlib.crc32(response.encode())

def collapsing(response):
    with open("run/metrics.jsonl") as lines:  # which has a line for each finished step, from 0
        return zlib.crc32(response.encode()) % 8 > 0 and len(lines.readlines()) < 5

def signed(response):
    return 2 * varied(response) - 1

def with_acc(response):
    return {"score": signed(response), "acc": 1, "length": len(response)}

def judge(response, data_source):
    assert data_source != "judged", "the judge is down"
    return varied(response)

class Served:
    def reset(self, row, images):
        pass

    def step(self, text):
        steps = len(open("run/metrics.jsonl").readlines()) if os.path.exists("run/metrics.jsonl") else 0
        if steps > 1 and os.path.exists("down"):
            raise ConnectionRefusedError("the service is down")
        return "", varied(text), True

def deleting(response):
    os.system("rm -f doomed.png")
    return varied(response)

def hanging(response):
    threading.Event().wait()

def stopping(response):
    os.kill(os.getppid(), signal.SIGUSR1)
    return varied(response)
"""


def prepare(folder):
    unpack_released_files(folder, "92c99d8")  # for their very small model
    (folder / "mine.py").write_text(REWARDS)
    return folder


def train(folder, *overrides, recipe="tiny-grpo", status=0):
    settings = (*COMMON, "run.dir=run", "train.decay=constant")
    return quick_nemo_ext("train", recipe, *settings, *overrides, cwd=folder, status=status)


def saved_steps(folder):
    return list(map(step_of, list_checkpoints(folder / "run")))


@pytest.fixture
def folder(tmp_path):
    return prepare(tmp_path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = prepare(tmp_path_factory.mktemp("finished"))
    train(folder)
    return folder


@pytest.fixture
def finished(original, tmp_path):
    """A run of four steps, with checkpoints at 2 and 4."""
    return shutil.copytree(original, tmp_path / "copy")


def flip_a_bit(path, place):
    content = bytearray(path.read_bytes())
    content[int(place * (len(content) - 1))] ^= 1
    path.write_bytes(content)


def test_one_flipped_bit_in_any_file_is_refused_by_name_with_the_last_whole_checkpoint(finished):
    checkpoint = finished / "run/checkpoints/step-000004"
    files = [path for path in checkpoint.rglob("*") if path.is_file()]
    assert len(files) > 10
    for path in files:
        for place in (0, 0.37, 1):
            flip_a_bit(path, place)
            with pytest.raises(
                UserError, match=rf"{re.escape(str(path))} is damaged.*last whole checkpoint is \S+000002"
            ):
                export_checkpoint(finished / "run", finished / "out")
            flip_a_bit(path, place)
    assert verified_state(checkpoint).step == 4 and not (finished / "out").exists()


@pytest.mark.parametrize(
    "damage", [lambda path: flip_a_bit(path, 0.5), lambda path: os.truncate(path, 4096), os.remove]
)
def test_a_damaged_checkpoint_is_not_resumed_and_nothing_is_lost(damage, finished, original):
    damage(finished / "run/checkpoints/step-000004/tensors/__0_0.distcp")
    assert re.search(r"__0_0.distcp is .*step-000002", train(finished, "run.steps=6", status=2))
    assert saved_steps(finished) == [2, 4]
    assert_same_weights(weights_in(finished / "run/hf"), weights_in(original / "run/hf"))


def test_a_damaged_older_checkpoint_is_named_and_stands_in_for_no_sound_one(finished):
    (finished / "run/checkpoints/step-000002/state.json").write_text("{")
    assert "step-000002/state.json is damaged" in train(finished, "run.steps=6")
    assert saved_steps(finished) == [2, 4, 6]


class Trap:
    def __init__(self, path):
        self._path = path

    def __reduce__(self):
        return os.mkdir, (str(self._path),)


def trap_in_the_metadata(tensors, trap):
    (tensors / ".metadata").write_bytes(pickle.dumps(trap))


def trap_in_an_entry(tensors, trap):
    metadata = pickle.loads((tensors / ".metadata").read_bytes())
    (place,) = (place for index, place in metadata.storage_data.items() if "common" in index.fqn)
    torch.save(trap, tensors / "more.distcp")
    place.relative_path, place.offset, place.length = "more.distcp", 0, (tensors / "more.distcp").stat().st_size
    (tensors / ".metadata").write_bytes(pickle.dumps(metadata))


@pytest.mark.parametrize("plant", [trap_in_the_metadata, trap_in_an_entry])
def test_loading_and_exporting_run_no_code_from_a_checkpoint(plant, finished):
    checkpoint = finished / "run/checkpoints/step-000004"
    (checkpoint / "checksums.json").unlink()
    plant(checkpoint / "tensors", Trap(finished / "sprung"))
    with pytest.raises(UserError, match="which loading would run"):
        export_checkpoint(checkpoint, finished / "out")
    assert "which loading would run" in train(finished, "run.steps=6", status=2)
    assert not (finished / "sprung").exists()


def test_a_run_that_diverges_stops_and_keeps_its_last_good_checkpoint(folder):
    write_rows(folder / "sft.jsonl", [{"question": "Why?", "answer": "So."}])
    settings = ("data.train=sft.jsonl", "data.validation=null", "checkpoint.every=1", "checkpoint.keep_last=1")
    train(folder, *settings, "run.steps=2", recipe="tiny-sft")
    output = train(folder, *settings, "run.steps=30", "train.lr=1e30", recipe="tiny-sft", status=1)
    assert "warning: Step 4: the gradient is not finite" in output
    assert re.search(r"diverged by step 8: 5 updates in a row.*last good checkpoint is \S+step-000002", output)
    assert saved_steps(folder) == [2, 3] and not (folder / "run/hf").exists()
    assert "train.lr: 0.001 -> 1e+30" in output
    assert load_recipe(str(folder / "run/earlier-recipes/1.yaml")).train.lr == 1e-3


def test_broken_weights_are_not_exported_when_the_last_update_was_skipped_nor_after_a_resume(folder):
    write_rows(folder / "sft.jsonl", [{"question": "Why?", "answer": "So."}])
    settings = ("data.train=sft.jsonl", "data.validation=null", "checkpoint.every=1", "checkpoint.keep_last=1")
    train(folder, *settings, "run.steps=2", recipe="tiny-sft")
    settings += ("run.steps=4", "train.lr=1e6", "checkpoint.background=false")
    for resumed_from in ("step-000002", "step-000003"):
        output = train(folder, *settings, recipe="tiny-sft", status=1)
        assert resumed_from in output and "diverged by step 4" in output
        assert saved_steps(folder) == [2, 3] and not (folder / "run/hf").exists()


def test_two_bad_updates_at_the_end_stop_a_run_even_with_a_resume_between_them():
    before, after = DivergenceTracker(limit=5), DivergenceTracker(limit=5)
    before.record(4, [float("nan")])
    after.load_state_dict(before.state_dict())
    assert not after.has_diverged(is_last_step=True)
    after.record(5, [float("nan")])
    assert after.has_diverged(is_last_step=True) and not after.has_diverged(is_last_step=False)


def test_a_deleted_image_saves_the_finished_steps(folder):
    shutil.copy(folder / "0.png", folder / "doomed.png")
    rows = [{"problem": "?", "answer": "a", "image": "doomed.png" if index == 10 else "0.png"} for index in range(12)]
    write_rows(folder / "long.jsonl", rows)
    settings = ("data.train=long.jsonl", "data.validation=null", "data.shuffle=false", "rewards=[mine.py:deleting]")
    assert "row 11: the image doomed.png is not in" in train(folder, *settings, "checkpoint.every=9", status=2)
    assert saved_steps(folder) == [3]


@pytest.mark.parametrize("recipe", ["tiny-grpo", "tiny-overlap", "tiny-sft"])
def test_a_bad_row_saves_the_finished_steps_and_the_run_goes_on_once_it_is_mended(recipe, folder):
    rows = [{"problem": "?", "answer": "a", "image": f"{index % 6}.png"} for index in range(12)]
    (folder / "broken.png").write_text("no picture")
    settings = ("data.train=long.jsonl", "data.validation=null", "data.shuffle=false", "checkpoint.every=9")
    write_rows(folder / "long.jsonl", rows)
    train(folder, *settings, "run.dir=unbroken", recipe=recipe)

    write_rows(folder / "long.jsonl", [*rows[:10], rows[10] | {"image": "broken.png"}, rows[11]])
    assert "long.jsonl, row 11" in train(folder, *settings, recipe=recipe, status=2)
    assert saved_steps(folder) == [3]
    write_rows(folder / "long.jsonl", rows[:11])
    assert "had 12 rows" in train(folder, *settings, recipe=recipe, status=2)
    write_rows(folder / "long.jsonl", rows)
    train(folder, *settings, recipe=recipe)
    assert [line["step"] for line in read_metrics(folder / "run")] == [0, 1, 2, 3, 4]
    if recipe != "tiny-overlap":  # whose last batch now comes from newer weights
        assert_same_weights(weights_in(folder / "run/hf"), weights_in(folder / "unbroken/hf"))


def test_the_users_own_files_are_never_overwritten(folder):
    (folder / "run").mkdir()
    own = {"recipe.yaml": "defaults: [tiny-grpo]  # mine\n", "metrics.jsonl": '{"step": 1}\n', "report.html": "<p>"}
    for name, text in own.items():
        (folder / "run" / name).write_text(text)
    assert "metrics.jsonl is not from a run" in train(folder, recipe="run/recipe.yaml", status=2)
    assert (folder / "run/metrics.jsonl").read_text() == own.pop("metrics.jsonl")
    (folder / "run/metrics.jsonl").unlink()
    train(folder, "run.steps=1", recipe="run/recipe.yaml")
    assert "is not a report" in quick_nemo_ext("report", "run", cwd=folder, status=2)
    assert all((folder / "run" / name).read_text() == text for name, text in own.items())
    assert load_recipe(str(folder / "run/recipe-in-full.yaml")).run.steps == 1


def test_a_copy_of_a_full_recipe_and_an_edited_one_are_the_users_own(folder, original):
    (folder / "run").mkdir()
    mine = Path(shutil.copy(original / "run/recipe.yaml", folder / "run"))
    copied = mine.read_text()
    train(folder, "run.steps=1", recipe="run/recipe.yaml")
    in_full = folder / "run/recipe-in-full.yaml"
    in_full.write_text(edited := in_full.read_text().replace("steps: 1\n", "steps: 1  # mine\n", 1))
    assert "run.steps: 1 -> 2" in train(folder, "run.steps=2", recipe="run/recipe.yaml")
    assert (mine.read_text(), in_full.read_text()) == (copied, edited)


def test_a_reward_that_always_hangs_stops_the_run_at_its_first_batch(folder):
    settings = ("rewards=[mine.py:hanging]", "rollout.reward_timeout=0.2", "data.validation=null")
    assert "took longer than rollout.reward_timeout" in train(folder, *settings, status=2)
    assert [line["step"] for line in read_metrics(folder / "run")] == [0]


def test_an_extended_run_that_is_stopped_has_no_model_that_passes_for_its_result(finished, original):
    assert "finished, at step 4" in train(finished, "run.steps=3")
    train(finished, "run.steps=9", "rewards=[mine.py:stopping]", status=75)
    assert not (finished / "run/hf").exists() and not (finished / "run/finished").exists()
    assert_same_weights(weights_in(finished / "run/hf-before-step-000005"), weights_in(original / "run/hf"))
    assert "is at step 5 already" in train(finished, status=2)


def test_one_answer_for_each_prompt_is_refused_unless_something_gives_a_gradient(folder, monkeypatch):
    monkeypatch.chdir(folder)
    for check in (Training, make_plan):
        with pytest.raises(UserError, match="no gradient"):
            check(load_recipe("tiny-grpo", [*COMMON, "algorithm.group_size=1"]))
        check(load_recipe("tiny-spo", [*COMMON, "algorithm.group_size=1"]))


def test_epochs_count_the_rows_that_dynamic_sampling_draws(folder):
    settings = ("rewards=[mine.py:flat_on_odd_rows]", "algorithm.dynamic_sampling=1", "data.shuffle=false")
    settings += ("run.steps=99", "run.epochs=3")
    train(folder, *settings)
    assert [line["train/generated_batches"] for line in read_metrics(folder / "run")[1:]] == [2, 2, 2]
    assert saved_steps(folder)[-1] == 3 and "raise run.epochs" in train(folder, *settings)


def test_accuracy_comes_from_acc_and_a_signed_score_is_not_called_accuracy(folder):
    def evaluate(reward):
        rewards = f"rewards=[format, {{function: 'mine.py:{reward}', sources: [held]}}]"
        arguments = ("eval", "tiny-grpo", *COMMON, rewards, "--source", "held", "--json")
        output = quick_nemo_ext(*arguments, "validation.samples=4", "validation.temperature=1", cwd=folder)
        return json.loads(output[output.index("{") :])

    signed, with_acc = evaluate("signed"), evaluate("with_acc")
    assert signed["accuracy"] is None and not signed["pass_at"] and -1 < signed["score"] == with_acc["score"] < 1
    assert with_acc["accuracy"] == with_acc["pass_at"]["1"] == 1 and with_acc["details"]["reward/with_acc/length"] > 0
    train(folder, "run.steps=1", "rewards=[mine.py:signed]", "validation.samples=4", "validation.temperature=1")
    assert read_metrics(folder / "run")[0].keys() & {"validation/score", "validation/accuracy"} == {"validation/score"}


def test_one_sources_judge_stops_the_run_unless_its_share_is_raised(folder):
    sources = "data.train=[{path: rows.jsonl, name: plain, weight: 2}, {path: rows.jsonl, name: judged, weight: 1}]"
    settings = (sources, "rewards=[mine.py:judge]", "checkpoint.every=9")
    assert re.search("from judged, in 3 batches in a row.*the judge is down", train(folder, *settings, status=2))
    assert saved_steps(folder) == [2]
    train(folder, *settings, "faults.reward_failures_by_source={judged: 1}")
    last = read_metrics(folder / "run")[-1]
    assert (last["train/reward_failure_rate/judged"], last["train/reward_failure_rate/plain"]) == (1, 0)
    quick_nemo_ext("report", "run", cwd=folder)
    assert "failure_rate/judged" in (folder / "run/report.html").read_text()


def test_a_run_whose_environment_dies_stops_untrained_on_that_and_resumes_when_it_is_back(folder):
    settings = ("tools.environment=mine.py:Served", "rewards=[environment]", "run.steps=3", "checkpoint.every=9")
    (folder / "down").touch()
    output = train(folder, *settings, "faults.outage_seconds=1", status=2)
    assert "Trying the batch again" in output and saved_steps(folder) == [1]
    assert re.search("error: .*the environment failed on .*ConnectionRefusedError: the service is down", output)
    (folder / "down").unlink()
    train(folder, *settings)
    assert [line["train/reward_failure_rate"] for line in read_metrics(folder / "run")[1:]] == [0, 0, 0]


def test_the_command_exits_although_a_users_file_leaves_a_blocked_thread(folder):
    (folder / "mine.py").write_text(f"{REWARDS}threading.Thread(target=threading.Event().wait, name='blocked').start()")
    output = train(folder, "run.steps=1", "rewards=[mine.py:varied]")
    assert "The trained model" in output and "the thread blocked has not ended" in output


def train_on_a_full_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))  # writes then fail as they do with no space left
    command_line("train", "tiny-grpo", *COMMON, "run.dir=run", "checkpoint.every=0")


def test_a_full_disk_is_named(folder):
    assert re.search(
        r"error: cannot write \S+/run/hf: File too large", run_program(train_on_a_full_disk, cwd=folder, status=1)
    )


def group(logprob, **second):
    choice = {"message": {"role": "assistant"}, "logprobs": {"content": [{"token": "token_id:40", "logprob": logprob}]}}
    other = {"logprobs": {"content": [{"token": "token_id:41", "logprob": logprob}]}}
    ask = {"role": "user", "content": "?"}
    first = {key: -value for key, value in second.items()}
    return [
        {"messages_and_choices": [ask, choice], "reward": 1} | first,
        {"messages_and_choices": [ask, other], "reward": 1} | second,
    ]


def use_a_learner():
    with Learner("tiny-grpo", *COMMON, "run.dir=run") as learner:
        with pytest.raises(RunError, match=r"differ from the trainer's by 9\.\d.*max_logprob_gap"):
            learner.step([group(-15.0)])
        flat, given = learner.step([group(-5.0)]), learner.step([group(-5.0, advantage=2.0)])
        learner.export("run/hf")
    Path("result.json").write_text(json.dumps([learner.steps, flat, given]))


def test_a_learner_checks_its_log_probs_uses_given_advantages_and_hands_over_to_train(folder):
    assert "differ from the trainer's by 0." in run_program(use_a_learner, cwd=folder)
    steps, flat, given = json.loads((folder / "result.json").read_text())
    assert (
        steps == 2 and 0.5 < flat["train/logprob_gap"] < 1 and flat["train/grad_norm"] == 0 < given["train/grad_norm"]
    )
    assert (folder / "run/hf/config.json").exists()
    assert "a Learner's" in train(folder)
    assert [line["step"] for line in read_metrics(folder / "run")] == [1, 2, 3, 4]


def test_recorded_groups_whose_log_probs_are_far_off_stop_the_run(folder):
    write_rows(folder / "groups.jsonl", [group(-15.0)] * 3)
    settings = ("data.train=null", "data.validation=null", "data.trajectories=groups.jsonl")
    assert "differ from the trainer's by 9." in train(folder, *settings, status=1)


@pytest.mark.parametrize("recipe", ["tiny-sft", "tiny-grpo", "tiny-async"])
@pytest.mark.parametrize("epochs", [1, 2])
def test_an_epoch_is_one_pass_over_the_rows_that_are_not_set_aside(recipe, epochs, folder):
    write_rows(
        folder / "half.jsonl", [{"question": "Why? " * (1 + 500 * (row % 2)), "answer": "So."} for row in range(12)]
    )
    settings = (
        "data.train=half.jsonl data.validation=null data.max_tokens=100 algorithm.prompts_per_step=2 run.steps=99"
    )
    settings += " train.lr=1e-3 train.warmup_steps=0 train.decay=linear train.final_lr_fraction=0.1"
    train(folder, *settings.split(), f"run.epochs={epochs}", recipe=recipe)
    last = read_metrics(folder / "run")[-1]
    assert (last["step"], last["train/lr"]) == (3 * epochs, pytest.approx(1e-4))
    assert "raise run.epochs" in train(folder, *settings.split(), f"run.epochs={epochs}", recipe=recipe)


def test_weights_that_the_last_update_has_broken_are_neither_saved_nor_exported(folder):
    write_rows(folder / "sft.jsonl", [{"question": "Why?", "answer": "So."}])
    settings = ("data.train=sft.jsonl", "data.validation=null", "checkpoint.every=1", "checkpoint.keep_last=1")
    train(folder, *settings, "run.steps=2", recipe="tiny-sft")
    sound = weights_in(folder / "run/hf")
    output = train(folder, *settings, "run.steps=3", "train.lr=1e30", recipe="tiny-sft", status=1)
    assert "diverged by step 3" in output and saved_steps(folder) == [2]
    assert_same_weights(weights_in(folder / "run/hf"), sound)


def test_entropy_is_reported_over_all_sampled_tokens_and_not_only_those_with_a_gradient(folder):
    train(folder, "rewards=[mine.py:flat_on_odd_rows]", "data.shuffle=false", "rollout.save=true", "run.steps=1")
    line = read_metrics(folder / "run")[-1]
    recipe = load_recipe("tiny-grpo", [*COMMON])
    reader = GroupReader(Pretrained(folder / recipe.model.path), recipe.data, recipe.algorithm)
    groups = RecordedGroups(str(folder / "run/rollouts"), reader)
    logprobs = [each.sampler_logprobs for index in range(len(groups)) for each in groups.group(index).trajectories]
    assert line["train/varied_groups"] < 1
    assert line["train/approx_entropy"] == pytest.approx(-np.concatenate(logprobs).mean())


def test_a_run_that_collapses_says_so_stops_resumes_and_keeps_its_best(folder):
    settings = "rewards=[mine.py:collapsing] run.steps=10 algorithm.prompts_per_step=6 validation.every=3 "
    settings += "checkpoint.every=50 checkpoint.keep_last=1 checkpoint.keep_best=true "
    settings += "monitor.stop_on_alarms=[rewards_flat]"
    output = train(folder, *settings.split(), status=1)
    alarms = read_alarms(folder / "run")
    assert {alarm.name for alarm in alarms} == {
        "accuracy_collapsed",
        "answers_cut_off",
        "gradient_lost",
        "rewards_flat",
    }
    assert all(5 <= alarm.step < 10 and output.count(f"ALARM {alarm.name}") == 1 for alarm in alarms)
    assert "error: stopped by the alarm rewards_flat, after saving step 9" in output and saved_steps(folder) == [3, 9]

    output = train(folder, *settings.split())
    assert "ALARM" not in output and read_alarms(folder / "run") == alarms and saved_steps(folder) == [3, 10]
    assert re.search(
        r"The trained model is in.*has gone wrong.*rewards_flat, since step 9.*of step 3\.\s*$", output, re.S
    )
    assert "model of step 3" in quick_nemo_ext("export", "--best", "run", "best", cwd=folder)
