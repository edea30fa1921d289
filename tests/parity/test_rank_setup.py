"""A rank's vision tower across devices and under recomputation, and its checks of replayed routes."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from nemo_ext.core.errors import RunError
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


def errors_for_routes(trainer, worker, group, wrong_routes):
    shape, messages = worker.pretrained.shape, []
    for wrong in wrong_routes:
        routes = np.tile(np.arange(shape.top_k), (len(group.trajectories[0]) - 1, shape.layers, 1))
        routes[3, 2] = wrong
        damaged = replace(group, trajectories=[replace(group.trajectories[0], routes=routes)], rewards=[1])
        with pytest.raises(RunError) as error:
            trainer.train(worker.algorithm.annotate([damaged]), 0)
        messages.append(str(error.value))
    return messages


def test_a_replayed_route_with_a_repeated_or_unknown_expert_is_refused(model):
    wrong = [[1, 1], [0, model.shape.experts], [-1, 0]]
    messages = on_ranks(recipe_for(model.folder), errors_for_routes, mixed_groups(model)[2], wrong)
    assert all(f"layer 2 is {route}" in message for route, message in zip(wrong, messages, strict=True))
