"""Groups of answers that another agent loop has recorded."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from nemo_ext import Learner, UserError
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.packing.planner import Planner
from nemo_ext.rollout.recorded import GroupReader
from nemo_ext.run.checkpoints.store import list_checkpoints
from tests.support.batches import noise
from tests.support.models import recipe_for, weights_in
from tests.support.reference import Reference


def choice(ids, logprobs=None):
    content = [
        {"token": f"token_id:{id}", "logprob": value}
        for id, value in zip(ids, logprobs or [-5.0] * len(ids), strict=True)
    ]
    return {
        "index": 0,
        "finish_reason": "stop",
        "message": {"role": "assistant", "content": "?"},
        "logprobs": {"content": content},
    }


def look(image):
    return {
        "role": "user",
        "content": [{"type": "image_url", "image_url": {"url": str(image)}}, {"type": "text", "text": "Well?"}],
    }


@pytest.fixture
def group(model, tmp_path):
    for index in range(2):
        noise(64, 64, index).save(tmp_path / f"{index}.png")
    end, plain = model.chat.end_of_turn_id, {"role": "assistant", "content": "red"}
    two_turns = [look(tmp_path / "0.png"), choice([40, 41]), {"role": "user", "content": "Sure?"}, choice([42, end])]
    other = {"messages_and_choices": [look(tmp_path / "1.png"), choice([43, 44, 45, end])]}
    return [
        {"messages_and_choices": two_turns, "reward": 1, "additional_histories": [other]},
        {
            "messages_and_choices": [
                look(tmp_path / "0.png"),
                choice([40, end]),
                {"role": "user", "content": "Sure?"},
                plain,
            ],
            "reward": 0,
        },
        {"messages_and_choices": [look(tmp_path / "0.png"), plain], "reward": 0.5},
    ]


def items_of(records, model, *overrides):
    recipe = recipe_for(model.folder, "data.trajectories=x", *overrides)
    group = GroupReader(model, recipe.data, recipe.algorithm).read(records, "", MediaFinder([model.folder]))
    return algorithm_for(recipe.algorithm, 8).annotate([group])[0]


def test_arts_advantages_weights_and_targets(group, model):
    first, history, second = items = items_of(group, model)
    assert [item.columns["advantages"][0] for item in items] == pytest.approx(
        np.array([0.5, 0.5, -0.5]) / (6**-0.5 + 1e-6)
    )
    assert [item.columns["loss_weights"][0] for item in items] == pytest.approx([1 / 16, 1 / 16, 1 / 4])
    assert second.trajectory.token_ids[second.trajectory.is_target].tolist() == [40, model.chat.end_of_turn_id]
    text = model.chat.tokenizer.decode(first.trajectory.token_ids)
    assert (
        model.chat.tokenizer.decode([40, 41]) + "<|im_end|>\n<|im_start|>user\nSure?<|im_end|>\n<|im_start|>assistant\n"
        in text
    )
    assert first.trajectory.target_count == 4 and history.columns["old_logprobs"].tolist() == [-5] * 4
    assert [
        item.columns["advantages"][0] for item in items_of(group, model, "algorithm.normalize_advantages=false")
    ] == [
        0.5,
        0.5,
        -0.5,
    ]


def test_prefixes_are_shared_but_different_images_never_collide(group, model):
    trajectories = [item.trajectory for item in items_of(group, model)]
    [[pack]] = Planner(model.family.positions, 1000).plan(trajectories, [0] * 3)
    assert len(pack.images) == 2 and len(pack.image_rows) == 8


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda group: group[0].pop("reward"), "reward: Field required"),
        (
            lambda group: group[0]["messages_and_choices"][1]["logprobs"]["content"][0].update(token="hi"),
            "token_id:123",
        ),
        (lambda group: group[0]["messages_and_choices"].append(choice([999_999])), "never samples"),
        (lambda group: [group.pop(0), group.pop(0)], "allow_training_without_logprobs"),
        (lambda group: group.clear(), "list of trajectories"),
    ],
)
def test_a_bad_group_is_refused_by_cause(spoil, message, group, model):
    spoil(group)
    with pytest.raises(UserError, match=message):
        items_of(group, model)


def test_the_python_api_trains_with_recorded_ratios_and_plain_turns_at_ratio_one(group, model, tmp_path):
    overrides = (
        f"model.path={model.folder}",
        f"run.dir={tmp_path / 'run'}",
        "data.allow_training_without_logprobs=true",
    )
    reference, expected = Reference(model.folder), 0
    for item in items_of(group, model, *overrides):
        ratio = (
            (reference.logprobs(item.trajectory, banned=model.banned_ids) - torch.tensor(item.columns["old_logprobs"]))
            .exp()
            .nan_to_num(1)
        )
        surrogate = torch.minimum(
            ratio * item.columns["advantages"][0], ratio.clamp(0.8, 1.2) * item.columns["advantages"][0]
        )
        expected -= surrogate.sum().item() / {True: 8, False: 4}[item.columns["advantages"][0] > 0] / 3

    def program():
        with Learner("tiny-grpo", *overrides) as learner:
            with pytest.raises(UserError, match="group 1: "):
                learner.step([group, []])
            assert learner.step([group])["train/loss"] == pytest.approx(expected, abs=1e-5)
            learner.export(tmp_path / "out")
            return subprocess.Popen(["cat"], stdin=subprocess.PIPE)

    # Leaving the block, even in another thread, ends its own processes and not the user's.
    with ThreadPoolExecutor(1) as thread, thread.submit(program).result() as own_process:
        assert own_process.poll() is None
    assert len(list_checkpoints(tmp_path / "run")) == 1
    assert not torch.equal(weights_in(tmp_path / "out")["lm_head.weight"], weights_in(model.folder)["lm_head.weight"])
