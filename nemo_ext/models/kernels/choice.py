"""The two routes from hidden states to the loss."""

from dataclasses import dataclass

from nemo_ext.algorithms.losses import Objective
from nemo_ext.models.kernels.logprobs import HeadKernels, TorchHead


@dataclass(frozen=True)
class LossKernels:
    """A head and an objective that belong to the same route."""

    head: HeadKernels
    objective: Objective


def loss_kernels(name: str) -> LossKernels:
    """`name` is `torch` or `triton`. Triton is imported only if it is chosen."""
    if name == "torch":
        return LossKernels(TorchHead(), None)
    from nemo_ext.models.kernels.triton_head import TritonHead
    from nemo_ext.models.kernels.triton_loss import triton_objective

    return LossKernels(TritonHead(), triton_objective)
