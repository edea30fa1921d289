"""The addresses, rank counts and schedule with which the trainer's ranks send new weights to the inference engines."""

from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist

from nemo_ext.transfer.messages import Message
from nemo_ext.transfer.schedule import Schedule


@dataclass(frozen=True)
class Connection:
    """Describes how the trainer's ranks and the inference engines' ranks connect, and who sends which weights to whom.

    Every rank gets the same description, which holds no open sockets. Engine ranks are numbered consecutively across
    all replicas. When trainer and engines share GPUs, the trainer rank and the engine rank with the same number are on
    the same GPU.
    """

    transport: str  # "host" (gloo, through CPU memory), "nccl", or "ipc" (CUDA IPC, on shared GPUs)
    host: str  # with `port`, the address of the TCP store through which the ranks find each other
    port: int
    timeout: timedelta
    schedule: Schedule
    trainer_ranks: int
    stages: int  # the trainer's pipeline stages
    replicas: int  # running copies of the inference engine

    @property
    def shards(self) -> int:
        """The number of ranks in one replica of the inference engine, each of which holds one shard of the model."""
        return len(self.schedule.needed_blocks)

    @property
    def engine_ranks(self) -> int:
        """The total number of engine ranks, over all replicas."""
        return self.replicas * self.shards

    def open_store(self) -> dist.Store:
        """Connects to the TCP store through which the ranks find each other, and returns the client."""
        return dist.TCPStore(self.host, self.port, timeout=self.timeout)

    def source_for(self, message: Message, engine_rank: int) -> int:
        """Returns the trainer rank that sends the weights in `message` to the inference engine rank `engine_rank`.

        When several trainer ranks hold the same values, they share the engine ranks between them, and each engine rank
        is served by the nearest.
        """
        span = self.trainer_ranks // self.stages if self.transport == "ipc" else self.engine_ranks
        return message.sources[engine_rank % span * len(message.sources) // span]

    def destinations(self, message: Message, trainer_rank: int) -> list[int]:
        """Returns the inference engine ranks, if any, to which `trainer_rank` sends the weights in `message`."""
        if trainer_rank not in message.sources:
            return []
        of_its_shard = range(message.shard, self.engine_ranks, self.shards)
        return [each for each in of_its_shard if self.source_for(message, each) == trainer_rank]
