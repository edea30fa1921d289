"""Sends the trainer's weights straight to the engines in buckets, and accounts for what arrives.

Each bucket travels as one tensor of bytes named by its number, so no transport ever meets a tensor above its limit.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from nemo_ext.allocator import without_expandable_segments
from nemo_ext.config.schema import Recipe
from nemo_ext.errors import RunError
from nemo_ext.models.buckets import Bucket, Chunk, checksum


def transport_for(recipe: Recipe) -> str:
    if recipe.engine != "vllm" or not recipe.cluster.has_gpus:
        return "host"
    # NCCL cannot connect two processes on one GPU.
    return "ipc" if recipe.rollout.placement == "colocated" else "nccl"


@dataclass(frozen=True)
class Connection:
    """The trainer's line to the engines' actors. It is the client that vLLM's transfer engines call."""

    transport: str
    engines: Sequence[Any]
    ranks_per_engine: int
    host: str  # of trainer rank 0

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """vLLM numbers the ranks of one replica; all of ours join the same broadcast."""
        infos = [dict(init_info) for _ in self.engines]
        if "rank_offset" in init_info:
            for index, info in enumerate(infos):
                info["rank_offset"] += index * self.ranks_per_engine
        self._call("init_weight_transfer_engine", [(info,) for info in infos])

    def start_weight_update(self) -> None:
        self._call("start_weight_update", [()] * len(self.engines))

    def update_weights(self, update_info: dict[str, Any]) -> None:
        import ray

        self._call("update_weights", [(ray.put(update_info),)] * len(self.engines))

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        self._call("finish_weight_update", [()] * len(self.engines))

    def _call(self, method: str, arguments: list[tuple]) -> None:
        import ray  # here, so that a worker can be used where Ray is not installed

        ray.get([engine.call.remote(method, *args) for engine, args in zip(self.engines, arguments, strict=True)])


class WeightSender:
    """Lives on every trainer rank, so that weights never pass through the driver."""

    def __init__(
        self,
        connection: Connection,
        rank: int,
        buckets: Sequence[Bucket],
        gather: Callable[[bool], Iterator[tuple[Bucket, Tensor]]],
    ) -> None:
        self._connection, self._rank, self._gather = connection, rank, gather
        self._checksums: list[int] = []
        self._transfer: Callable[[], None] = self._through_host_memory
        if connection.transport != "host":
            from nemo_ext.rollout.vllm_transfer import open_sender

            self._transfer = open_sender(connection, rank, buckets, self._named_buckets).send_weights

    def send(self) -> list[int]:
        self._checksums = []
        with without_expandable_segments() if self._connection.transport == "ipc" else nullcontext():
            self._transfer()
        return self._checksums

    def _named_buckets(self) -> Iterator[tuple[str, Tensor]]:
        # With CUDA IPC each engine rank reads from the trainer rank on its own GPU.
        for index, (_, data) in enumerate(self._gather(self._connection.transport == "ipc")):
            if self._rank == 0:
                self._checksums.append(checksum(data))
            yield str(index), data

    def _through_host_memory(self) -> None:
        if self._rank == 0:
            self._connection.start_weight_update()
        for name, data in self._named_buckets():
            if self._rank == 0:
                self._connection.update_weights({"name": name, "data": data.cpu().numpy()})
        if self._rank == 0:
            self._connection.finish_weight_update()


class Receipt:
    """An engine rank's record of one refit."""

    def __init__(self, buckets: Sequence[Bucket]) -> None:
        self._buckets = buckets
        self._checksums: dict[int, int] = {}
        self.loaded: set[str] = set()  # the engine's own parameter names

    def unpack(self, name: str, data: Tensor) -> Iterator[tuple[Chunk, Tensor]]:
        self._checksums[int(name)] = checksum(data)
        return self._buckets[int(name)].views(data)

    def require_loaded(self, parameters: Iterable[str]) -> None:
        if missing := sorted(set(parameters) - self.loaded):
            raise RunError(f"the refit left {len(missing)} of the engine's parameters unset, such as {missing[0]}")

    def require_checksums(self, sent: Sequence[int]) -> None:
        for index, (bucket, expected) in enumerate(zip(self._buckets, sent, strict=True)):
            if self._checksums.get(index) != expected:
                fate = "arrived changed" if index in self._checksums else "never arrived"
                raise RunError(f"in the refit, bucket {index}, which starts with {bucket.chunks[0].name}, {fate}")
