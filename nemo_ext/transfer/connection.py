"""All that a rank of either side must know to take part in refits."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from nemo_ext.transfer.messages import Message
from nemo_ext.transfer.schedule import Schedule


@dataclass(frozen=True)
class Connection:
    """Engine ranks are numbered through all replicas. On shared GPUs, ranks of the same number share one."""

    transport: str  # host, nccl or ipc
    host: str  # of the store where they meet
    port: int
    timeout: timedelta
    schedule: Schedule
    trainer_ranks: int
    stages: int
    replicas: int

    @property
    def shards(self) -> int:
        """The ranks of one replica."""
        return len(self.schedule.wants)

    @property
    def engine_ranks(self) -> int:
        """Those of all replicas."""
        return self.replicas * self.shards

    def open_store(self) -> dist.Store:
        """A client of the meeting point."""
        return dist.TCPStore(self.host, self.port, timeout=self.timeout)

    def source_for(self, message: Message, engine_rank: int) -> int:
        """The trainer rank that sends it there. Ranks with equal values share the work, and the nearest is taken."""
        span = self.trainer_ranks // self.stages if self.transport == "ipc" else self.engine_ranks
        return message.sources[engine_rank % span * len(message.sources) // span]

    def destinations(self, message: Message, trainer_rank: int) -> list[int]:
        """The engine ranks that get it from this trainer rank."""
        if trainer_rank not in message.sources:
            return []
        of_its_shard = range(message.shard, self.engine_ranks, self.shards)
        return [each for each in of_its_shard if self.source_for(message, each) == trainer_rank]
