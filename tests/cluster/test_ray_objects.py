"""Ray's object store: the images and routes that stay in it, a fault of its own, and our patch for that."""

import shutil

from tests.support.batches import noise, write_rows
from tests.support.command import nemo_ext
from tests.support.models import assert_same_weights, weights_in
from tests.support.without_ray import quick_nemo_ext


def test_ray_still_loses_an_object_that_two_threads_receive_and_it_is_found_again(tmp_path):
    nemo_ext(cwd=tmp_path, python=("-m", "tests.support.borrowing"))


def test_routes_bypass_the_driver_and_outlive_their_engine(tmp_path):
    assert "Unhandled error" not in nemo_ext(cwd=tmp_path, python=("-m", "tests.support.bulk"))


def test_stored_images_and_routes_train_and_resume_to_the_same_weights_as_those_in_the_driver(model_dir, tmp_path):
    for index in range(6):
        noise(64, 64, index).save(tmp_path / f"{index}.png")
    rows = write_rows(tmp_path / "rows.jsonl", [{"problem": "?", "images": [f"{index}.png"]} for index in range(6)])
    arguments = (
        f"train tiny-overlap model.path={model_dir} data.train={rows} data.validation=null train.lr=1e-2 run.steps=4 "
        "rewards=[nemo_ext.demo.rewards:arbitrary] algorithm.prompts_per_step=3 algorithm.group_size=3 "
        "rollout.max_new_tokens=4 rollout.replay_routes=true checkpoint.every=2 checkpoint.keep_last=9"
    ).split()
    quick_nemo_ext(*arguments, "run.dir=plain", cwd=tmp_path)
    expected, run = weights_in(tmp_path / "plain" / "hf"), tmp_path / "run"
    output = nemo_ext(*arguments, "run.dir=run", "cluster.runtime=ray", "data.media_workers=1", cwd=tmp_path)
    assert (run / "logs" / "media-worker-0.log").exists() and "media worker cannot" not in output
    assert_same_weights(weights_in(run / "hf"), expected)
    for folder in ("hf", "checkpoints/step-000004"):
        shutil.rmtree(run / folder)
    assert "step-000002" in quick_nemo_ext(*arguments, "run.dir=run", cwd=tmp_path)
    assert_same_weights(weights_in(run / "hf"), expected)
