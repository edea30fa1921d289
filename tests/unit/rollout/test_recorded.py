"""Groups of answers that another agent loop has recorded."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from nemo_ext import Learner, UserError
from nemo_ext.algorithms.choice import algorithm_for
from nemo_ext.data.image_files import MediaFinder
from nemo_ext.packing.planner import Planner
from nemo_ext.rollout.recorded import GroupReader, RecordedGroups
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


def exchanges(*replies, models="aa", **response):
    """Returns an ART trajectory in which each request holds the whole conversation so far."""
    messages, captured = [], []
    for ids, name in zip(replies, models, strict=False):
        messages = [*messages, {"role": "user", "content": "Well?"}]
        sampled = choice(ids) | {"token_ids": ids, "logprobs": None, "compact_logprobs": [-5.0] * len(ids)}
        captured.append(
            {"request": {"model": name, "messages": messages}, "response": {"choices": [sampled]} | response}
        )
        messages = [*messages, sampled["message"]]
    return {"exchanges": {"chat_completions": captured}}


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


def test_exchanges_train_each_reply_once_after_its_own_request(model):
    records = [exchanges([40, 41], [42]) | {"reward": 1}, exchanges([43], prompt_token_ids=[50, 51])]  # reward 0
    first, second, other = items = items_of(records, model, "data.allow_training_without_logprobs=true")
    assert [item.trajectory.token_ids[item.trajectory.is_target].tolist() for item in items] == [[40, 41], [42], [43]]
    assert [item.columns["advantages"][0] for item in items] == pytest.approx([1, 1, -1], rel=1e-5)
    assert [item.columns["loss_weights"][0] for item in items] == pytest.approx([1 / 6, 1 / 6, 1 / 2])
    asked, tokenizer = records[0]["exchanges"]["chat_completions"][1]["request"]["messages"], model.chat.tokenizer
    assert tokenizer.decode(second.trajectory.token_ids[:-1]) == tokenizer.render(asked, open_turn=True)
    assert other.trajectory.token_ids.tolist() == [50, 51, 43] and first.columns["old_logprobs"].tolist() == [-5, -5]


def test_a_parquet_log_and_a_lone_list_are_read_as_groups(model, tmp_path):
    def opened(name):
        recipe = recipe_for(model.folder, "data.trajectories=x")
        groups = RecordedGroups(str(tmp_path / name), GroupReader(model, recipe.data, recipe.algorithm))
        return [groups.group(index).rewards for index in range(len(groups))]

    places = [(0, 0), (0, 1), (1, None), (2, 0)]  # group 1 is empty
    records = [exchanges([40]) | {"reward": reward} for reward in range(4)]
    rows = [
        {"format_version": 2, "group_index": group, "trajectory_index": place, "trajectory_json": json.dumps(record)}
        for (group, place), record in zip(places, records, strict=True)
    ]
    for step in range(2):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / f"{step}.parquet")
    assert opened("*.parquet") == [[0, 1], [3]] * 2
    (tmp_path / "one.jsonl").write_text(json.dumps(records))
    assert opened("one.jsonl") == [[0, 1, 2, 3]]
    pq.write_table(pa.Table.from_pylist([{"group_index": 0, "reward": 1.0}]), tmp_path / "old.parquet")
    with pytest.raises(UserError, match="first format"):
        opened("old.parquet")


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
        (lambda group: group[0].update(reward="high"), "reward: Input should be a valid number"),
        (lambda group: group.append({"reward": 1}), "needs messages_and_choices or exchanges"),
        (lambda group: group.append({"exchanges": {"responses": [{}]}}), "exchanges.responses cannot be read"),
        (lambda group: group.append(exchanges([40], [41], models="ab")), "exchanges with a, b"),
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
