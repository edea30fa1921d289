"""What the driver may ask of a trainer rank. It can be imported without Megatron."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from nemo_ext.packing.tree import Pack
from nemo_ext.runtime.handles import uses_storage
from nemo_ext.trainer.micro_batch import Distribution, MicroBatch, TargetScores, UpdateReport
from nemo_ext.transfer.blocks import HeldBlocks
from nemo_ext.transfer.connection import Connection


class Rank(ABC):
    """One process of the trainer. All ranks get each call together, but for `open_store`."""

    @abstractmethod
    def open_store(self, host: str) -> int:
        """Called on rank 0 alone. Returns the port that the others join."""

    @abstractmethod
    def join_at(self, host: str, port: int) -> None:
        """Forms the process groups."""

    @abstractmethod
    def check_collectives(self) -> float:
        """Returns the bandwidth, in GB/s."""

    @uses_storage
    @abstractmethod
    def build(self, trainable: bool = True) -> str:
        """Reads the model. Returns the back ends in use."""

    @abstractmethod
    def logprobs(
        self, packs: Sequence[Pack], distribution: Distribution, reference: bool = False
    ) -> list[TargetScores]:
        """Scores the targets of each pack. Only one rank of each data-parallel copy reports; the others return []."""

    @abstractmethod
    def update(
        self, batches: Sequence[MicroBatch], distribution: Distribution, lr: float, trace: Path | None = None
    ) -> UpdateReport:
        """One optimizer update. With `trace`, it is profiled into a file of about that name."""

    @abstractmethod
    def gradient_norm(self, batches: Sequence[MicroBatch], distribution: Distribution) -> float:
        """The norm of these micro-batches' gradient. No weight changes."""

    @abstractmethod
    def remember_images(self, is_on: bool) -> None:
        """While on, a frozen tower encodes each image once."""

    @abstractmethod
    def peak_memory(self) -> dict[str, int]:
        """Bytes, by phase, since the last call."""

    @uses_storage
    @abstractmethod
    def start_saving(self, folder: Path, in_background: bool) -> None:
        """Writes its share of the weights and the optimizer's state; in the background, from a copy.

        Offloaded state is not copied, so there must then be no update until `written_files` has an answer.
        """

    @uses_storage
    @abstractmethod
    def load(self, folder: Path) -> None:
        """Reads its share of what ranks in any layout have saved."""

    @uses_storage
    @abstractmethod
    def written_files(self) -> dict[Path, str] | None:
        """The hashes of this rank's files in the latest save, or None while it is writing them."""

    @uses_storage
    @abstractmethod
    def hash_share(self, paths: Sequence[Path]) -> dict[Path, str]:
        """The hashes of this rank's share of the files."""

    @uses_storage
    @abstractmethod
    def export(self, folder: Path) -> None:
        """Writes the weights in Hugging Face's layout."""

    @uses_storage
    @abstractmethod
    def export_adapter(self, folder: Path) -> None:
        """Writes LoRA's adapters in PEFT's layout."""

    @abstractmethod
    def held_weights(self) -> HeldBlocks:
        """The blocks that it can supply in a refit."""

    @abstractmethod
    def open_meeting(self, host: str) -> int:
        """Rank 0 returns the port of a new store, where both sides meet to `connect`."""

    @abstractmethod
    def connect(self, connection: Connection) -> None:
        """The engines must do so at the same time."""

    @abstractmethod
    def refit(self, only_changes: bool) -> None:
        """Sends the engines the weights, or only those that training changes. They must receive at the same time."""

    @abstractmethod
    def park_optimizer(self) -> None:
        """Makes room for an engine's weights. Ours stay until they have been sent."""

    @abstractmethod
    def park_weights(self) -> None:
        """Makes room for an engine's cache."""

    @abstractmethod
    def unpark(self) -> None:
        """Brings back all that was parked."""
