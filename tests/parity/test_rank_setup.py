"""A rank's vision tower across devices and under recomputation."""

import pytest
import torch

from tests.support.batches import mixed_groups
from tests.support.models import recipe_for
from tests.support.ranks import on_ranks


def tower_constants_after_a_move(trainer, worker):
    worker.stage.chunks[0].bfloat16().to("meta")
    tensors = (value for module in worker.stage.chunks[0].vision.modules() for value in vars(module).values())
    places = {(each.device.type, each.dtype) for each in tensors if torch.is_tensor(each)}
    return places, torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cudnn.allow_tf32


def test_the_towers_constants_move_with_it_in_fp32_and_cudnn_is_restrained(model_dir):
    assert on_ranks(recipe_for(model_dir), tower_constants_after_a_move) == ({("meta", torch.float32)}, False, False)


def runs_of_the_towers_first_block(trainer, worker, group):
    runs = []
    worker.stage.chunks[0].vision.blocks[0].norm1.register_forward_pre_hook(lambda *_: runs.append(1))
    trainer.train(worker.algorithm.annotate([group]), 0)
    return len(runs)


@pytest.mark.parametrize(("recompute", "runs"), [("false", 1), ("[vision]", 2)])
def test_a_recomputed_tower_runs_again_in_the_backward_pass(recompute, runs, model):
    recipe = recipe_for(model.folder, f"train.recompute={recompute}")
    assert on_ranks(recipe, runs_of_the_towers_first_block, mixed_groups(model)[0]) == runs
