"""`parallel.dispatcher=overlapped`: its gradients against transformers', and the order of its work."""

from types import SimpleNamespace
from unittest import mock

import torch.distributed as dist

from tests.support.batches import mixed_groups
from tests.support.models import recipe_for
from tests.support.ranks import gradients, on_ranks
from tests.support.reference import Reference, relative_errors


def gradients_and_transfers(trainer, worker, groups):
    """Returns the gradients, and how many transfers were under way at each start of the experts' work.

    A transfer is made only when it is awaited, and its output holds NaN until then, so reading one early spoils all.
    """
    under_way, seen, transfer = [], {"forward": [], "backward": []}, dist.all_to_all_single

    def late_transfer(output, *args, async_op):
        under_way.append(output.fill_(float("nan")))
        return SimpleNamespace(wait=lambda: (transfer(output, *args), under_way.pop()))

    def watch(experts, inputs, outputs):
        seen["forward"].append(len(under_way))
        if outputs[0].requires_grad:
            outputs[0].register_hook(lambda _: seen["backward"].append(len(under_way)))

    for layer in worker.stage.chunks[0].decoder.layers:
        layer.mlp.experts.register_forward_hook(watch)
    with mock.patch.object(dist, "all_to_all_single", late_transfer):
        return gradients(trainer, worker, *worker.algorithm.annotate(groups)), seen


def test_experts_always_compute_beside_a_transfer_and_match_transformers(hybrid):
    settings = "parallel.expert=2 parallel.dispatcher=overlapped train.recompute=[mlp] train.overlap_grad_reduce=true"
    groups = mixed_groups(hybrid)[:3]
    ours, under_way = on_ranks(recipe_for(hybrid.folder, *settings.split()), gradients_and_transfers, groups)
    assert max(relative_errors(ours, Reference(hybrid.folder).grpo(groups, 1, hybrid.banned_ids)[1]).values()) < 1e-4
    assert min(under_way["forward"]) > 0 and min(under_way["backward"]) > 0
