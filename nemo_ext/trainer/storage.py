"""How large a checkpoint is, and how long the file system may take over it."""

from nemo_ext.config.cluster import Cluster
from nemo_ext.config.model import Model
from nemo_ext.models.lora import AdapterTable
from nemo_ext.models.pretrained import Pretrained
from nemo_ext.models.table import WeightMapping

_OPTIMIZER_BYTES = 12  # a master weight and two moments


def checkpoint_bytes(settings: Model, model: Pretrained) -> int:
    """The weights, or with LoRA the adapters, and the optimizer's state."""
    if settings.lora.rank:
        stored = trained = AdapterTable(model, settings.lora).rows
    else:
        stored = model.table
        trained = [row for row in stored if model.family.part_of(row.megatron[0]) not in settings.frozen]
    return settings.dtype_bytes * _elements(stored) + _OPTIMIZER_BYTES * _elements(trained)


def storage_seconds(settings: Model, cluster: Cluster, model: Pretrained) -> float:
    """An estimate for the largest read or write of a run: a checkpoint, or the whole model."""
    weights = settings.dtype_bytes * _elements(model.table)
    return max(checkpoint_bytes(settings, model), weights) / (cluster.storage_gb_per_second * 1e9)


def _elements(rows: list[WeightMapping]) -> int:
    return sum((len(row.layers) or 1) * row.elements for row in rows)
