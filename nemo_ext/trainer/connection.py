"""Where the trainer sends its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nemo_ext.inference.engine import Engine
from nemo_ext.runtime.handles import Handle, results


@dataclass(frozen=True)
class Connection:
    """The trainer's line to the engines' actors. It is the client that vLLM's transfer engines call."""

    transport: str
    engines: Sequence[Handle[Engine]]
    ranks_per_engine: int
    host: str  # of trainer rank 0

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """vLLM numbers the ranks of one replica; all of ours join the same broadcast."""
        calls = []
        for index, engine in enumerate(self.engines):
            info = dict(init_info)
            if "rank_offset" in info:
                info["rank_offset"] += index * self.ranks_per_engine
            calls.append(engine.submit(Engine.init_weight_transfer_engine, info))
        results(calls)

    def start_weight_update(self) -> None:
        """Before the first bucket."""
        results([engine.submit(Engine.start_weight_update) for engine in self.engines])

    def update_weights(self, update_info: dict[str, Any]) -> None:
        """A bucket, or word of one that comes by another way."""
        shared = self.engines[0].share(update_info)
        results([engine.submit(Engine.update_weights, shared) for engine in self.engines])

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """After the last bucket."""
        results([engine.submit(Engine.finish_weight_update) for engine in self.engines])
