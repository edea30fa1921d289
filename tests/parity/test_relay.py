"""A refit from real trainer ranks to the engines beside them."""

from functools import partial

import pytest
import torch
import torch.distributed as dist

from nemo_ext.system.threads import WorkerThread
from nemo_ext.transfer import relay
from nemo_ext.transfer.receiving import Receiver
from tests.support.batches import mixed_groups
from tests.support.models import recipe_for, weights_in
from tests.support.ranks import on_ranks
from tests.support.refit import CPU, connection_for, shards_of


def relay_to_a_thread(trainer, worker, groups, folder):
    """Each rank has an engine rank beside it, in a thread. Sharing a buffer then needs no CUDA."""
    trainer.train(worker.algorithm.annotate(groups), lr=1e-2)
    worker.export(folder)
    dist.barrier()
    model = worker.pretrained
    tensors = {name: model.as_in_table(name, tensor) for name, tensor in weights_in(folder).items()}
    shards, held = shards_of(tensors, 2, axis=1), trainer.ranks.call(type(worker).held_weights)
    stages, needed_blocks = worker.layout.pipeline, [shard.needed_blocks for shard in shards]
    own, _store = connection_for(held, needed_blocks, torch.float32, 200_000, "ipc", stages, worker.layout.ranks // 2)
    shard, buffers = shards[worker.rank % 2], {}
    relay._gpu_identity, relay._finish_work_on = str, lambda device: None
    relay.reduce_tensor = lambda tensor: (buffers.update(shared=tensor), [None] * 15)
    relay.rebuild_cuda_tensor = lambda *arguments: buffers["shared"]

    receiver = WorkerThread().submit(partial(Receiver, own, worker.rank, CPU, shard))
    worker.connect(own)
    sizes = []
    for only_changes in (False, True):
        shard.finished.clear()
        received = WorkerThread().submit(partial(receiver.result().receive, only_changes))
        worker.refit(only_changes)
        sizes.append(received.result())
        shard.assert_holds(tensors)
    return sizes, shard.finished


@pytest.mark.parametrize(
    ("layout", "changing"),
    [
        ("parallel.pipeline=2 parallel.expert=2 parallel.tensor=2 model.freeze=[vision,projector]", "language_model"),
        ("parallel.expert=2 model.lora.rank=2 model.lora.targets=[attention]", "_proj.weight"),
        ("parallel.tensor=2 cluster.cpu_ranks=4 model.lora.rank=2", "_proj"),
    ],
)
def test_real_ranks_relay_their_weights_to_the_engine_beside_each(layout, changing, model, tmp_path):
    recipe = recipe_for(model.folder, *layout.split())
    (everything, changes), sent_again = on_ranks(recipe, relay_to_a_thread, mixed_groups(model)[:2], tmp_path)
    assert changes < everything
    assert set(sent_again) - {"lm_head.weight"} == {name for name in model.tensor_shapes if changing in name}
