"""The entry point that creates a trainer rank in a worker process that has not imported Megatron yet."""

from nemo_ext.compat.megatron_importing import lean_imports
from nemo_ext.config.component_settings import TrainerSettings
from nemo_ext.config.layout import Layout
from nemo_ext.trainer.rank import Rank


def new_rank(settings: TrainerSettings, layout: Layout, rank: int, device: str) -> Rank:
    """Imports Megatron and returns a new `MegatronRank`.

    It starts faster than a plain import would, since it keeps Megatron from importing packages that are not needed.
    """
    with lean_imports():
        from nemo_ext.trainer.megatron_rank import MegatronRank

    return MegatronRank(settings, layout, rank, device)
