"""Offloading the trainer's state to host memory."""

from unittest import mock

import torch

from nemo_ext.trainer.offloading import Offloader
from tests.support.batches import mixed_groups
from tests.support.models import recipe_for
from tests.support.ranks import on_ranks


def bytes_allocated_by_each_offloading(trainer, worker, groups):
    from nemo_ext.trainer import offloading

    sizes = []
    with mock.patch.object(offloading, "host_bytes", wraps=offloading.host_bytes) as allocating:
        for _ in range(3):
            trainer.train(worker.algorithm.annotate(groups), 1e-3)
            allocating.reset_mock()
            worker.offload_optimizer()
            worker.offload_weights()
            worker.restore_to_gpu()
            sizes.append(sum(call.args[0] for call in allocating.call_args_list))
    return sizes


def test_offloading_allocates_nothing_after_the_first_step(model):
    recipe = recipe_for(model.folder, "model.dtype=bfloat16")
    first, *later = on_ranks(recipe, bytes_allocated_by_each_offloading, mixed_groups(model)[:1])
    assert first > 0 and later == [0, 0]


def test_frozen_tensors_are_copied_to_the_host_only_once():
    offloader, weights = Offloader(torch.device("cpu")), torch.arange(4.0)
    for _ in range(2):
        offloader.store([weights], are_frozen=True)
        assert weights.untyped_storage().nbytes() == 0
        offloader.restore()
        assert weights.tolist() == [0, 1, 2, 3]
        weights += 1  # a second copy would keep this
