"""Saving, loading under any layout, and export."""

import psutil
import pytest
import torch
import torch.distributed as dist

from nemo_ext.demo.model import write_demo_model
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.run.checkpoints.export import export_checkpoint
from nemo_ext.run.checkpoints.store import (
    MODEL_FOLDER,
    STATE_FILE,
    TENSORS,
)
from tests.support.batches import mixed_groups
from tests.support.marks import on_one_gpu
from tests.support.models import assert_same_weights, recipe_for, roughen, weights_in
from tests.support.ranks import on_ranks, whole_tensors
from tests.support.resuming import state


def update(trainer, worker, groups):
    trainer.train(worker.algorithm.annotate(groups), 1e-3)
    weights = whole_tensors(worker, dtype=worker.dtype)
    holders = [holder for adam in worker.optimizer._adams() for holder in (*adam.state.values(), *adam.param_groups)]
    return weights, {int(holder["step"]) for holder in holders if "step" in holder}


def save(trainer, worker, folder):
    if worker.rank == 0:
        for name in (TENSORS, MODEL_FOLDER):
            (folder / name).mkdir(parents=True)
        trainer.write_side_files(folder / MODEL_FOLDER)
        (folder / STATE_FILE).write_text(state(2).model_dump_json())
    dist.barrier()
    worker.start_saving(folder / TENSORS, in_background=False)
    dist.barrier()


def train_save_train(trainer, worker, groups, folder):
    update(trainer, worker, groups[:2])
    saved, _ = update(trainer, worker, groups[2:4])
    save(trainer, worker, folder)
    return saved, update(trainer, worker, groups[5:])


def load_train(trainer, worker, groups, folder):
    worker.load(folder / TENSORS)
    return update(trainer, worker, groups[5:])


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("parallel.tensor=2 parallel.expert=2", "parallel.pipeline=2"),
        ("parallel.pipeline=2", "parallel.tensor=2 parallel.expert=2"),
        ("cluster.cpu_ranks=3", "parallel.tensor=2 cluster.cpu_ranks=4"),
    ],
)
def test_the_next_update_is_the_same_under_another_layout(first, second, model, tmp_path):
    groups, folder = mixed_groups(model), tmp_path / "checkpoint"
    # The key bias of the tower has no gradient but rounding noise, which a tiny epsilon would blow up.
    recipes = [recipe_for(model.folder, "train.eps=1e-6", *layout.split()) for layout in (first, second)]
    saved, (expected, steps) = on_ranks(recipes[0], train_save_train, groups, folder)
    weights, resumed_steps = on_ranks(recipes[1], load_train, groups, folder)
    assert steps == resumed_steps == {3}
    worst = max((weights[name] - tensor).abs().max() for name, tensor in expected.items())
    print(f"largest difference {worst:.1e}")
    assert worst < 1e-5
    export_checkpoint(folder, tmp_path / "hf", bucket_bytes=70_000)
    assert_same_weights(weights_in(tmp_path / "hf"), saved)


def test_virtual_stages_with_a_tied_head_save_what_one_rank_goes_on_from(tmp_path):
    write_demo_model(tmp_path / "model", family="qwen2_vl")
    roughen(tmp_path / "model")
    model = Pretrained(tmp_path / "model")
    groups, folder = mixed_groups(model), tmp_path / "checkpoint"
    virtual = "parallel.pipeline=2 parallel.virtual_stages=2 cluster.cpu_ranks=4 train.micro_batch_tokens=100 "
    virtual += "train.overlap_grad_reduce=true train.overlap_param_gather=true"
    first, second = (recipe_for(model.folder, "train.eps=1e-6", *layout.split()) for layout in (virtual, ""))
    _, (expected, _) = on_ranks(first, train_save_train, groups, folder)
    weights, _ = on_ranks(second, load_train, groups, folder)
    assert model.shape.is_tied and max((weights[name] - each).abs().max() for name, each in expected.items()) < 1e-5


@pytest.mark.parametrize(
    "layout",
    [
        "parallel.expert=2 train.overlap_grad_reduce=true train.overlap_param_gather=true",
        *on_one_gpu("model.layers=local"),
        pytest.param("cluster.gpus_per_node=1 train.optimizer_offload=0.4", marks=pytest.mark.gpu),
        pytest.param("cluster.gpus_per_node=1 train.optimizer_offload=1", marks=pytest.mark.gpu),
    ],
)
def test_bf16_with_frozen_parts_resumes_with_its_master_weights(layout, model, tmp_path):
    recipe, groups = (
        recipe_for(model.folder, "model.dtype=bfloat16", "model.freeze=[vision]", *layout.split()),
        mixed_groups(model),
    )
    saved, (expected, steps) = on_ranks(recipe, train_save_train, groups, tmp_path / "checkpoint")
    weights, resumed_steps = on_ranks(recipe, load_train, groups, tmp_path / "checkpoint")
    assert steps == resumed_steps == {3}
    if recipe.cluster.has_gpus:  # the backward pass adds in no fixed order there
        torch.testing.assert_close(weights, expected, atol=2e-4, rtol=2**-7)
    else:
        assert_same_weights(weights, expected)
    export_checkpoint(tmp_path / "checkpoint", tmp_path / "hf")
    assert_same_weights(weights_in(tmp_path / "hf"), saved)


def peaks_while_saving_and_loading(trainer, worker, folder):
    list(worker.optimizer.shards())
    before = psutil.Process().memory_info().rss
    save(trainer, worker, folder)
    worker.load(folder / TENSORS)
    return max(trainer.peak_memory().values()), before / 1e9


def test_a_ranks_memory_while_saving_and_loading_does_not_grow_with_data_parallelism(tiny_qwen_dir, tmp_path):
    (one, one_before), (four, four_before) = (
        on_ranks(
            recipe_for(tiny_qwen_dir, f"cluster.cpu_ranks={ranks}"),
            peaks_while_saving_and_loading,
            tmp_path / str(ranks),
        )
        for ranks in (1, 4)
    )
    print(f"peak GB: one rank {one:.2f} (from {one_before:.2f}), four ranks {four:.2f} (from {four_before:.2f})")
    assert four < one and four - four_before < one - one_before + 0.05  # gathering would add 0.24
