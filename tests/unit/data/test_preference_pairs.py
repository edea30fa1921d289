"""The record shapes of preference pairs."""

import pytest

from nemo_ext.commands.check_data import check_data
from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.data.rows import BadRow, SetAside
from nemo_ext.run.setup import open_data
from tests.support.batches import noise, write_rows
from tests.support.models import recipe_for


@pytest.fixture
def read(model, tmp_path):
    noise(64, 64).save(tmp_path / "a.png")

    def read(row):
        rows = write_rows(tmp_path / "rows.jsonl", [row | {"images": ["a.png"]}])
        return open_data(str(rows), recipe_for(model.folder, base="tiny-dpo"), model).usable(0)

    return read


def said(role, text):
    return {"role": role, "content": text}


ASKED, GOOD, BAD = [said("user", "<image>Which?")], [said("assistant", "Good")], [said("assistant", "Bad")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "<image>Which?", "chosen": "Good", "rejected": "Bad"},
        {"prompt": ASKED, "chosen": GOOD, "rejected": BAD},
        {"chosen": ASKED + GOOD, "rejected": ASKED + BAD, "score_chosen": 8},
        {"prompt": "<image>Which?", "chosen": ASKED + GOOD, "rejected": ASKED + BAD, "messages": ASKED + GOOD},
        {"prompt": "Which? ", "chosen": ASKED + GOOD, "rejected": ASKED + BAD},
        {"instruction": "<image>Which?", "input": "", "chosen": "Good", "rejected": "Bad"},
        {
            "conversations": [{"from": "human", "value": "<image>Which?"}],
            "chosen": {"from": "gpt", "value": "Good"},
            "rejected": {"from": "gpt", "value": "Bad"},
        },
        {"messages": ASKED + GOOD, "rejected_response": "Bad"},
        {"messages": ASKED + GOOD, "rejected_response": BAD},
        {"messages": ASKED + GOOD, "rejected_messages": ASKED + BAD},
        {"messages": ASKED + GOOD, "rejected_response": '[{"role": "assistant", "content": "Bad"}]'},
        {"messages": ASKED + GOOD, "rejected_response": "Bad", "rejected_images": ["a.png"]},
    ],
)
def test_every_record_shape_gives_the_same_pair(row, read, model):
    example, decode = read(row), model.chat.tokenizer.decode
    chosen, rejected = example.trajectories
    assert [decode(each.token_ids[each.is_target]) for each in (chosen, rejected)] == [
        "Good<|im_end|>\n",
        "Bad<|im_end|>\n",
    ]
    assert decode(chosen.token_ids[~chosen.is_target]) == decode(rejected.token_ids[~rejected.is_target])
    assert decode(chosen.token_ids).count("Which?") == 1 and not example.sample.warnings
    assert chosen.images[0].image is rejected.images[0].image


def looking(side, result, reply):
    call = f'{{"name": "look", "arguments": {{"side": "{side}"}}}}'
    return [said("tool_call", call), said("tool_response", result), said("assistant", reply)]


def trained(tokens, model):
    return model.chat.tokenizer.decode(tokens.token_ids[tokens.is_target])


@pytest.mark.parametrize("rejected", ["Bad", looking("top", "Nothing", "Bad")])
def test_rejected_response_replaces_all_after_the_last_user_turn(rejected, read, model):
    row = {"messages": ASKED + looking("left", "A cat", "Good"), "rejected_response": rejected}
    chosen, other = read(row).trajectories
    assert "left" in trained(chosen, model) and ("top" in trained(other, model)) == (rejected != "Bad")
    assert "left" not in model.chat.tokenizer.decode(other.token_ids)


@pytest.mark.parametrize(
    ("row", "widths"),
    [
        ({"messages": ASKED + GOOD, "rejected_images": ["b.png"]}, [96]),
        ({"prompt": ASKED, "chosen": "Good", "rejected": "Bad", "rejected_images": ["b.png"]}, [96]),
        ({"messages": ASKED + GOOD, "rejected_response": looking("top", "<image>", "Bad")}, [64, 96]),
        ({"messages": ASKED + GOOD, "rejected_messages": ASKED + looking("top", "<image>", "Bad")}, [64, 96]),
    ],
)
def test_rejected_images_are_those_of_the_rejected_conversation(row, widths, read, model, tmp_path):
    noise(96, 64).save(tmp_path / "b.png")
    example = read({"rejected_images": ["a.png", "b.png"]} | row)
    assert [[span.image.pixels.shape[1] for span in each.images] for each in example.trajectories] == [[64], widths]
    assert trained(example.tokens, model) == "Good<|im_end|>\n" and not example.sample.warnings


def test_a_pair_that_another_reply_hides_is_refused(read):
    with pytest.raises(UserError, match="the row has another reply"):
        read({"messages": ASKED + GOOD, "chosen": "Better", "rejected": "Bad"})


def test_the_turns_that_both_have_are_context(read, model):
    earlier = [*ASKED, said("assistant", "Which what?"), said("user", "Colour.")]
    pair, decode = read({"chosen": earlier + GOOD, "rejected": earlier + BAD}).trajectories, model.chat.tokenizer.decode
    assert [decode(each.token_ids[each.is_target]) for each in pair] == ["Good<|im_end|>\n", "Bad<|im_end|>\n"]
    assert all("Which what?" in decode(each.token_ids) for each in pair)


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"prompt": "?", "chosen": "a"}, BadRow, "needs a rejected answer"),
        ({"prompt": "?", "rejected": "a"}, BadRow, "needs a chosen answer"),
        ({"prompt": "?", "chosen": "a", "rejected": "a"}, SetAside, "same answer"),
        ({"chosen": ASKED + GOOD, "rejected": [said("user", "<image>Why?"), *BAD]}, BadRow, "first differ"),
        ({"messages": ASKED + GOOD, "rejected_response": "b", "rejected_images": ["b.png"]}, BadRow, "b.png is not"),
        ({"messages": ASKED + GOOD, "rejected_images": ["a.png", "a.png"]}, BadRow, "1 <image> places"),
        ({"messages": ASKED + GOOD, "rejected_images": ["a.png"]}, SetAside, "same answer"),
        ({"messages": ASKED + GOOD, "rejected_response": [*BAD, said("tool", "<image>")]}, BadRow, "rejected_images"),
        ({"prompt": "?", "chosen": "a", "rejected": "b " * 5000}, SetAside, "data.max_tokens"),
    ],
)
def test_a_row_that_is_no_pair_says_why(row, kind, message, read):
    with pytest.raises(kind, match=message):
        read(row)


def test_data_check_shows_both_and_the_plan_has_no_second_copy_with_lora(model, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "?", "chosen": "a", "rejected": "b"}])
    (shown,) = check_data(load_recipe("tiny-dpo"), str(rows), str(model.folder), show=1)["shown"]
    assert (shown["targets"], shown["rejected"]["targets"]) == (["a<|im_end|>\n"], ["b<|im_end|>\n"])
    for rank in (0, 8):
        estimate = make_plan(load_recipe("qwen3-vl-30b-a3b-dpo", [f"model.lora.rank={rank}"])).estimate
        assert estimate.fits and bool(estimate.host["reference"]) == (rank == 0)
    with pytest.raises(UserError, match="dpo samples nothing"):
        load_recipe("tiny-dpo", ["rollout.max_staleness=2"])
