"""The Megatron trainer against unmodified transformers, in every kind of layout."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from nemo_ext.core.trajectory import TrajectoryGroup
from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.packing.context import context_shard
from tests.support.batches import answered, mixed_groups, noise, plain, prompt
from tests.support.marks import on_one_gpu
from tests.support.models import assert_same_weights, recipe_for, roughen, weights_in
from tests.support.parity import COMMON, TEMPERATURE, assert_parity, assert_within_the_bf16_bound, measure
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import Reference, relative_errors

LAYOUTS = {
    "one rank": "",
    "TP2": "parallel.tensor=2",
    "CP2": "parallel.context=2",
    "CP2 TP2 EP2": "parallel.context=2 parallel.tensor=2 parallel.expert=2",
    "CP2 PP2, recompute": "parallel.context=2 parallel.pipeline=2 train.recompute=true",
    "EP2": "parallel.expert=2",
    "PP2": "parallel.pipeline=2",
    "PP2 EP2, some parts recomputed": "parallel.pipeline=2 parallel.expert=2 train.recompute=[attention,mlp,vision]",
    "DP2": "cluster.cpu_ranks=2",
    "PP2 uneven, recompute": "parallel.pipeline=2 parallel.stage_layers=[3,1] train.recompute=true",
    "PP3 TP2, recompute": "parallel.pipeline=3 parallel.tensor=2 train.recompute=true",
    "Bridge, TP2 PP2 EP2": "model.provider=bridge parallel.tensor=2 parallel.pipeline=2 parallel.expert=2",
    "TP2 PP2 EP4": "parallel.tensor=2 parallel.pipeline=2 parallel.expert=4",
}


@pytest.fixture(scope="module")
def groups(model):
    return mixed_groups(model)


@pytest.fixture(scope="module")
def expected(model, groups):
    return Reference(model.folder).grpo(groups, TEMPERATURE, model.banned_ids)


@pytest.fixture(scope="module")
def longer(model):
    """Groups with longer answers, and transformers' log-probs and gradients for them in fp32 and in bf16.

    Most of bf16's error comes from the few tokens whose experts flip, so it takes many tokens to measure.
    """
    groups = mixed_groups(model, longer_by=40)
    references = (Reference(model.folder), Reference(model.folder, torch.bfloat16))
    return groups, *(each.grpo(groups, TEMPERATURE, model.banned_ids) for each in references)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fp32_matches_transformers_and_exports_bit_for_bit(layout, model_dir, groups, expected, tmp_path):
    recipe = recipe_for(model_dir, *COMMON, *LAYOUTS[layout].split())
    assert_parity(on_ranks(recipe, measure, groups, tmp_path), expected)
    assert_same_weights(weights_in(tmp_path), weights_in(model_dir))


@pytest.mark.parametrize(
    "layout",
    [
        *on_one_gpu("model.layers=local"),
        "parallel.tensor=2 parallel.pipeline=2 parallel.expert=2",
        "parallel.context=2 parallel.tensor=2 parallel.expert=2",
        pytest.param(
            "cluster.gpus_per_node=1 model.layers=transformer_engine",
            marks=[pytest.mark.gpu, pytest.mark.needs("transformer-engine")],
        ),
        pytest.param(
            "cluster.gpus_per_node=4 model.provider=bridge parallel.tensor=2 parallel.pipeline=2 parallel.expert=2",
            marks=[pytest.mark.gpu(4), pytest.mark.needs("transformer-engine")],
        ),
        pytest.param(
            "cluster.gpus_per_node=2 parallel.expert=2 parallel.dispatcher=overlapped",
            marks=[pytest.mark.gpu(2), pytest.mark.needs("transformer-engine")],
        ),
        pytest.param(
            "cluster.gpus_per_node=2 parallel.pipeline=2 parallel.virtual_stages=2 train.overlap_grad_reduce=true",
            marks=pytest.mark.gpu(2),
        ),
        pytest.param(
            "cluster.gpus_per_node=2 parallel.expert=2 parallel.dispatcher=deepep",
            marks=[pytest.mark.gpu(2), pytest.mark.needs("deep-ep")],
        ),
    ],
)
def test_bf16_errs_at_most_twice_as_much_as_transformers_does(layout, model, longer, tmp_path):
    groups, expected, theirs = longer
    recipe = recipe_for(model.folder, *COMMON, "model.dtype=bfloat16", "train.micro_batch_tokens=600", *layout.split())
    for outcome in on_ranks(recipe, measure, groups, tmp_path):
        assert_within_the_bf16_bound(outcome, theirs, expected)
    rounded = {name: tensor.bfloat16() for name, tensor in weights_in(model.folder).items()}
    assert_same_weights(weights_in(tmp_path), rounded)


@pytest.fixture(scope="module")
def deeper(tmp_path_factory):
    """A model with layers enough for four chunks, its groups, and what transformers makes of them."""
    folder = tmp_path_factory.mktemp("deeper")
    write_demo_model(folder, text_config={"num_hidden_layers": 7})
    roughen(folder)
    model = Pretrained(folder)
    groups = mixed_groups(model)
    return folder, groups, Reference(folder).grpo(groups, TEMPERATURE, model.banned_ids)


@pytest.mark.parametrize(
    "more",
    [
        "parallel.stage_layers=balanced parallel.expert=2 train.recompute=true train.overlap_grad_reduce=true",
        "model.provider=bridge parallel.tensor=2",
        "parallel.pipeline=3 parallel.context=2",
    ],
)
def test_virtual_stages_match_transformers_and_export_bit_for_bit(more, deeper, tmp_path):
    folder, groups, expected = deeper
    recipe = recipe_for(folder, *COMMON, "parallel.pipeline=2", "parallel.virtual_stages=2", *more.split())
    assert_parity(on_ranks(recipe, measure, groups, tmp_path), expected)
    assert_same_weights(weights_in(tmp_path), weights_in(folder))


def losses_with_ever_more_packs(trainer, worker, groups):
    losses = {}
    for budget in (10_000, 100, 50, 25):
        trainer.planner = replace(trainer.planner, token_budget=budget, overhead=10_000)
        (items,) = worker.algorithm.annotate(groups)
        trainer.logprobs([item.trajectory for item in items], trainer.distribution)
        losses[len(trainer.micro_batches(items)[0])] = trainer.train([items], lr=0)["train/loss"]
    return losses


@pytest.mark.parametrize(("stages", "virtual"), [(2, 2), (2, 4), (3, 2), (4, 2)])
def test_virtual_stages_do_not_hang_with_few_packs_or_many(stages, virtual, tmp_path):
    write_demo_model(tmp_path, family="idefics3", text_config={"num_hidden_layers": 8})
    answers = [plain([index] * 10, range(20, 22 + index)) for index in range(1, 15)]
    recipe = recipe_for(tmp_path, f"parallel.pipeline={stages}", f"parallel.virtual_stages={virtual}", base="tiny-sft")
    losses = on_ranks(recipe, losses_with_ever_more_packs, [TrajectoryGroup("", [answer]) for answer in answers])
    assert min(losses) == 2 * stages < max(losses)
    assert max(losses.values()) - min(losses.values()) < 1e-5


def transfers_of_an_update(trainer, worker, groups):
    """Returns the dtype of each tensor that the first stage sends, and whether a layer ran before it was waited for."""
    from megatron.core.pipeline_parallel import p2p_communication

    exchange, sent, layers_run = p2p_communication._p2p_ops, [], []
    for chunk in worker.stage.chunks:
        chunk.decoder.register_forward_hook(lambda *_: layers_run.append(None))

    def watched(**tensors):
        requests, started = exchange(**tensors), len(layers_run)
        if request := requests.get("send_next"):
            dtype = tensors["tensor_send_next"].dtype
            wait = lambda: (sent.append((dtype, len(layers_run) > started)), request.wait())  # noqa: E731
            requests["send_next"] = SimpleNamespace(wait=wait)
        return requests

    p2p_communication._p2p_ops, p2p_communication._batched_p2p_ops = watched, None  # which shapes would travel through
    trainer.planner = replace(trainer.planner, token_budget=25)
    trainer.train(worker.algorithm.annotate(groups), lr=0)
    return sent


def test_virtual_stages_send_no_shapes_and_compute_while_their_tensors_travel(tmp_path):
    write_demo_model(tmp_path, family="idefics3", text_config={"num_hidden_layers": 4})
    groups = [TrajectoryGroup("", [plain([index] * 10, range(20, 22 + index))]) for index in range(1, 9)]
    recipe = recipe_for(tmp_path, "parallel.pipeline=2", "parallel.virtual_stages=2", base="tiny-sft")
    dtypes, overlapped = zip(*on_ranks(recipe, transfers_of_an_update, groups), strict=True)
    assert set(dtypes) == {torch.float32} and sum(overlapped) > len(overlapped) / 2


def gradients_only(trainer, worker, groups):
    assert (type(worker._kernels.head).__name__ == "TritonHead") == (worker.settings.kernels == "triton")
    (items,) = worker.algorithm.annotate(groups)
    images_by_rank = [sum(len(batch.pack.images) for batch in share) for share in trainer.micro_batches(items)]
    return images_by_rank, gradients(trainer, worker, items)


def test_an_image_on_one_data_parallel_rank_only_trains_the_tower(model, groups):
    pair = [groups[0], groups[2]]
    images_by_rank, grads = on_ranks(recipe_for(model.folder, "cluster.cpu_ranks=2"), gradients_only, pair)
    assert sorted(images_by_rank) == [0, 1]
    assert max(relative_errors(grads, Reference(model.folder).grpo(pair, 1, model.banned_ids)[1]).values()) < 1e-4


def off_policy_gradients(trainer, worker, groups):
    (items,) = worker.algorithm.annotate(groups)
    scored = trainer.logprobs([item.trajectory for item in items], trainer.distribution)
    for index, (item, logprobs) in enumerate(zip(items, scored, strict=True)):
        item.columns["old_logprobs"] = logprobs + np.random.default_rng(index).normal(0, 0.5, len(logprobs))
    return [batch.pack for batch in trainer.micro_batches(items)[0]], gradients(trainer, worker, items)


def test_gspo_with_an_image_and_an_answer_across_shards_and_a_rank_without_targets(model):
    question = prompt(model, "<image>?", noise(256, 256))
    short, long = ([answered(question, range(start, start + size)) for start in (40, 90)] for size in (2, 45))
    other = [answered(prompt(model, "<image>!", noise(256, 256, 1)), each.token_ids[-45:]) for each in long]
    groups = [TrajectoryGroup("short", short, [0, 1]), TrajectoryGroup("long", other, [1, 0])]
    settings = (
        "algorithm.name=gspo",
        "algorithm.clip_low=0.9",
        "algorithm.clip_high=9",
        "train.micro_batch_tokens=170",
    )
    packs, grads = on_ranks(recipe_for(model.folder, *settings, "parallel.context=2"), off_policy_gradients, groups)
    halves = [[context_shard(pack, rank, 2)[0] for rank in (0, 1)] for pack in packs]
    assert all(len(half.image_rows) for pair in halves for half in pair)
    assert sorted(min(len(half.target_ids) for half in pair) > 0 for pair in halves) == [False, True]
    _, expected = on_ranks(recipe_for(model.folder, *settings), off_policy_gradients, groups)
    assert max(relative_errors(grads, expected).values()) < 1e-4


def test_the_triton_kernels_under_tensor_parallelism(model, groups):
    recipe = recipe_for(model.folder, "parallel.tensor=2", "train.kernels=triton", f"rollout.temperature={TEMPERATURE}")
    _, grads = on_ranks(recipe, gradients_only, groups[:3])
    expected = Reference(model.folder).grpo(groups[:3], TEMPERATURE, model.banned_ids)[1]
    assert max(relative_errors(grads, expected).values()) < 1e-4
