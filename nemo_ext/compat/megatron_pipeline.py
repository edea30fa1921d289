"""Lets Megatron's pipeline stages exchange micro-batches of different lengths without waiting for each other.

Megatron would send each tensor's shape ahead of it, and read that on the host. Both stages would then stop at every
transfer, even one that is meant to overlap with computation. Here every stage has the packs, and so knows the shapes.
"""

from collections.abc import Iterator, Sequence
from typing import Any

from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from megatron.core.pipeline_parallel.schedules import get_schedule_table
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_config import TransformerConfig

NEEDED_BY = {"megatron-core": "==0.21.*"}

type _Shape = tuple[int, int, int]


def schedule_arguments(config: TransformerConfig, tokens: Sequence[int]) -> dict[str, Any]:
    """Returns the further arguments of Megatron's schedule for one run over micro-batches of so many `tokens` each."""
    if config.pipeline_model_parallel_size == 1:
        return {}
    groups = ProcessGroupCollection.use_mpu_process_groups()
    return {"p2p_communicator": _KnownShapes(groups, config, tokens), "pg_collection": groups}


class _KnownShapes(P2PCommunicator):
    """Megatron's communicator between pipeline stages, which looks up the shape of each tensor that it receives."""

    def __init__(self, groups: ProcessGroupCollection, config: TransformerConfig, tokens: Sequence[int]) -> None:
        super().__init__(groups.pp, config)
        ranks, chunks = groups.tp.size() * groups.cp.size(), config.virtual_pipeline_model_parallel_size or 1
        # The order of a stage's forward passes, and with its chunks counted from the last, of its backward passes.
        turns = get_schedule_table(len(tokens), chunks, config.microbatch_group_size_per_vp_stage)

        def arriving(is_at_the_start: bool) -> Iterator[_Shape]:
            for pack, chunk in turns:
                if chunk or not is_at_the_start:  # the chunk at which a pass starts receives nothing
                    yield tokens[pack] // ranks, 1, config.hidden_size

        self._hidden_states, self._gradients = arriving(self.is_pp_first_stage), arriving(self.is_pp_last_stage)

    def _communicate_shapes(
        self, tensor_send_next: Any, tensor_send_prev: Any, recv_prev: bool, recv_next: bool
    ) -> tuple[_Shape | None, _Shape | None]:
        return next(self._hidden_states) if recv_prev else None, next(self._gradients) if recv_next else None
