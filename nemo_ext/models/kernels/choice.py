"""Chooses between the PyTorch and Triton implementations of the log-prob and loss computations."""

from dataclasses import dataclass

from nemo_ext.algorithms.losses import Objective
from nemo_ext.models.kernels.logprobs import HeadKernels, TorchHead


@dataclass(frozen=True)
class LossKernels:
    """The kernels for the LM head's log-probs and for the clipped RL loss, either both PyTorch or both Triton.

    An `objective` of None means the plain PyTorch loss.
    """

    head: HeadKernels
    objective: Objective


def loss_kernels(name: str) -> LossKernels:
    """Returns the log-prob and loss kernels for `name`, which is `torch` or `triton`.

    Triton is imported only if it is chosen.
    """
    if name == "torch":
        return LossKernels(TorchHead(), None)
    from nemo_ext.models.kernels.triton_head import TritonHead
    from nemo_ext.models.kernels.triton_loss import triton_objective

    return LossKernels(TritonHead(), triton_objective)
