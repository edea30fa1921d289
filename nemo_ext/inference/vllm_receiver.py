"""What we run within each of vLLM's workers: above all, the refit."""

from typing import Any

from vllm.config import set_current_vllm_config

from nemo_ext.compat import vllm_patches
from nemo_ext.core.errors import RunError
from nemo_ext.inference.vllm_shards import VllmShard
from nemo_ext.models.table import Shape
from nemo_ext.transfer.blocks import NeededBlock
from nemo_ext.transfer.connection import Connection
from nemo_ext.transfer.reading import BlockReader, read_into
from nemo_ext.transfer.receiving import Receiver


class WorkerExtension:
    """Mixed into vLLM's workers. Its methods return a RunError, since vLLM would keep only the text of one raised."""

    rank: int
    device: Any
    vllm_config: Any
    model_runner: Any

    def allow_expert_parallelism_on_a_cpu(self) -> None:
        """Before the first request."""
        vllm_patches.apply_expert_map_on_cpu()
        vllm_patches.add_uneven_cpu_collectives()

    def find_own_shard(self, shapes: dict[str, Shape], experts: frozenset[str]) -> list[NeededBlock] | RunError:
        """What this worker needs of the model's tensors."""
        model, dtype = self.model_runner.get_model(), self.vllm_config.model_config.dtype
        try:
            with set_current_vllm_config(self.vllm_config):
                self._shard = VllmShard(model, shapes, experts, dtype)
        except RunError as error:
            return error
        return self._shard.needed_blocks

    def connect_to_trainer(self, connection: Connection, first_rank: int) -> RunError | None:
        """`first_rank` is the number, among all engine ranks, of this engine's first worker."""
        try:
            self._receiver = Receiver(connection, first_rank + self.rank, self.device, self._shard)
        except RunError as error:
            return error
        return None

    def receive_from_trainer(self, only_changes: bool) -> int | RunError:
        """Returns the bytes that came."""
        vllm_patches.clear_deepstack_scratch(self.model_runner.get_model())
        try:
            with set_current_vllm_config(self.vllm_config):
                return self._receiver.receive(only_changes)
        except RunError as error:
            return error

    def read_from_files(self, reader: BlockReader) -> None:
        """Fills this worker's shard of the weights from a model folder or a checkpoint."""
        vllm_patches.clear_deepstack_scratch(self.model_runner.get_model())
        with set_current_vllm_config(self.vllm_config):
            read_into(self._shard, reader)
