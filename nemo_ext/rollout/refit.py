"""Sends the trainer's weights straight to the engines, a bucket at a time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nemo_ext.models.buckets import Bucket


@dataclass
class WeightSender:
    """Lives on the trainer's ranks, so that weights never pass through the driver."""

    engines: Sequence[Any]

    def send(self, buckets: Iterator[tuple[Bucket, Tensor]], version: int, rank: int) -> None:
        import ray

        for bucket, data in buckets:
            if rank == 0:
                shared = ray.put(data.cpu().numpy())
                ray.get([engine.call.remote("load_bucket", bucket, shared) for engine in self.engines])
        if rank == 0:
            ray.get([engine.call.remote("set_version", version) for engine in self.engines])
