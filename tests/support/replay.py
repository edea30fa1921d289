"""Checks that, with route replay, the trainer's MoE routers choose the experts recorded in the trajectories."""

import torch
import torch.distributed as dist

from tests.support.ranks import gradients


def replayed(trainer, worker, groups):
    (items,) = worker.algorithm.annotate(groups)
    packs = [batch.pack for batch in trainer.micro_batches(items)[worker.layout.data_rank(worker.rank)]]
    seen = {layer: [] for layer in worker.stage.chunks[0].decoder.layers}
    for layer, choices in seen.items():
        layer.mlp.router.register_forward_hook(
            lambda _, __, out, to=choices: to.append(out[1].nonzero()[:, 1].tolist())
        )
    grads = gradients(trainer, worker, items)
    agrees = True
    for layer, choices in seen.items():
        parts = (
            torch.tensor(pack.routes).chunk(worker.layout.tensor)[worker.stage.chunks[0].rank_offsets.tensor_rank]
            for pack in packs
        )
        recorded = [part[:, layer.layer_number - 1].sort().values.flatten().tolist() for part in parts]
        agrees &= sorted(choices) == sorted(recorded * 2)  # once forward, once recomputed
    everywhere = torch.tensor(int(agrees))
    dist.all_reduce(everywhere, dist.ReduceOp.MIN)
    return len(packs), bool(everywhere), grads
