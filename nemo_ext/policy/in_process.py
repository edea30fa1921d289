"""A one-rank trainer without Ray, for the selftest and for benchmarks."""

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from nemo_ext.config.layout import plan_layout
from nemo_ext.config.schema import Recipe
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.policy.trainer import Trainer


class _OneRank:
    def __init__(self, worker: Any) -> None:
        self._worker = worker

    def call(self, method: str, *args: Any) -> list[Any]:
        return [getattr(self._worker, method)(*args)]

    def scatter(self, method: str, shares: Sequence[Any], share_of_rank: Sequence[int], *args: Any) -> list[Any]:
        return self.call(method, shares[0], *args)


def trainer_in_this_process(recipe: Recipe, model: Pretrained, trains: bool = True) -> Trainer:
    """Builds the model. Without `trains` there is no optimizer."""
    from nemo_ext.policy.worker import PolicyWorker

    layout = plan_layout(recipe, model.shape)
    worker = PolicyWorker(recipe, layout, 0, "cuda:0" if recipe.cluster.has_gpus else "cpu")
    worker.join(dist.HashStore())
    worker.build(trains)
    return Trainer(_OneRank(worker), recipe, layout, model)
