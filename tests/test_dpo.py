"""Preference pairs: their record shapes, and the loss against TRL's DPOTrainer."""

import shutil

import datasets
import pytest
import torch

from benchmarks.dpo import pair, trl_trainer
from nemo_ext.commands.check_data import check_data
from nemo_ext.commands.plan import make_plan
from nemo_ext.config.loading import load_recipe
from nemo_ext.core.errors import UserError
from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.data.rows import BadRow, SetAside
from nemo_ext.models.reading import WeightFiles
from nemo_ext.run.setup import open_data
from tests.support.batches import noise, write_rows
from tests.support.models import recipe_for, roughen
from tests.support.ranks import on_ranks, summed_gradients
from tests.support.reference import relative_errors
from tests.support.resuming import assert_resumes_exactly

PAIRS = [
    pair("What is this?", "A grey square.", "A dog, or perhaps two dogs.", [noise(96, 64, 1)]),
    pair("Compare them.", "The first is wider.", "The first is red.", [noise(224, 96, 2), noise(64, 64, 3)]),
    pair("Count.", "3", "Far too many to count, I fear.", [noise(64, 128, 4)]),
]


def with_other_weights(trainer, worker, groups, folder):
    """The reference stays the model that the rank was built from."""
    from nemo_ext.models.pretrained import Pretrained

    WeightFiles(Pretrained(folder)).load(worker.stage.param_slices(worker.pretrained.table), 2**20)
    (items,) = trainer.algorithm.annotate(groups)
    trainer._fill("reference_logprobs", items, plan := trainer._plan(items))
    assert all(len(pack.members) % 2 == 0 and len(pack.images) <= 2 for packs in plan for pack in packs)
    shares = trainer.micro_batches(items, plan)[worker.layout.data_rank(worker.rank)]
    return sum(
        each.loss for each in trainer.ranks.call(type(worker).backward, shares, trainer.distribution)
    ), summed_gradients(worker)


@pytest.mark.parametrize(
    ("sft", "layout"),
    [
        (0, ""),
        (0.5, "parallel.context=2 cluster.cpu_ranks=4"),
        pytest.param(0, "parallel.tensor=2 parallel.pipeline=2 parallel.expert=2", marks=pytest.mark.slow),
    ],
)
def test_the_loss_and_gradients_match_trls(sft, layout, model, tmp_path):
    moved = shutil.copytree(model.folder, tmp_path / "moved")
    roughen(moved, seed=2)
    kinds = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, sft]} if sft else {}
    theirs = trl_trainer(moved, model.folder, PAIRS, tmp_path / "trl", beta=0.2, **kinds)
    loss = theirs.compute_loss(theirs.model.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    expected = {name: model.as_in_table(name, each.grad) for name, each in theirs.model.named_parameters()}

    datasets.Dataset.from_list(PAIRS).to_parquet(tmp_path / "pairs.parquet")
    settings = f"algorithm.dpo_beta=0.2 algorithm.dpo_sft_coef={sft} train.micro_batch_tokens=20 {layout}"
    recipe = recipe_for(model.folder, *settings.split(), base="tiny-dpo")
    examples = open_data(str(tmp_path / "pairs.parquet"), recipe, model).first_examples()
    ours, gradients = on_ranks(
        recipe, with_other_weights, [TrajectoryGroup("", e.trajectories) for e in examples], moved
    )
    print(abs(ours - loss.item()), max(relative_errors(gradients, expected).values()))
    assert ours == pytest.approx(loss.item(), abs=1e-4) and abs(ours - torch.tensor(2).log()) > 0.01
    assert max(relative_errors(gradients, expected).values()) < 1e-4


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


def test_a_pair_that_another_reply_hides_is_refused(read):
    with pytest.raises(UserError, match="the row has another reply"):
        read({"messages": ASKED + GOOD, "chosen": "Better", "rejected": "Bad"})


def test_the_turns_that_both_have_are_context(read, model):
    earlier = [*ASKED, said("assistant", "Which what?"), said("user", "Colour.")]
    for each in read({"chosen": earlier + GOOD, "rejected": earlier + BAD}).trajectories:
        assert "what" not in model.chat.tokenizer.decode(each.token_ids[each.is_target])


@pytest.mark.parametrize(
    ("row", "kind", "message"),
    [
        ({"prompt": "?", "chosen": "a"}, BadRow, "needs a rejected answer"),
        ({"prompt": "?", "rejected": "a"}, BadRow, "needs a chosen answer"),
        ({"prompt": "?", "chosen": "a", "rejected": "a"}, SetAside, "same answer"),
        ({"chosen": ASKED + GOOD, "rejected": [said("user", "<image>Why?"), *BAD]}, BadRow, "first differ"),
        ({"messages": ASKED + GOOD, "rejected_response": "b", "rejected_images": ["b.png"]}, BadRow, "same prompt"),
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


@pytest.mark.parametrize("rank", [0, 4])
def test_the_tiny_recipe_resumes_exactly(rank, model_dir, tmp_path):
    settings = [f"model.path={model_dir}", f"model.lora.rank={rank}", "algorithm.dpo_sft_coef=0"]
    settings += ["data.validation=demo:pairs", "validation.max_rows=6"]
    first, *_, last = assert_resumes_exactly("tiny-dpo", *settings, cwd=tmp_path)
    assert first["train/loss"] == pytest.approx(0.693147) and first["train/preference_margin"] == 0
    assert last["train/preference_margin"] != 0 and 0 <= last["validation/preference_accuracy"] <= 1
