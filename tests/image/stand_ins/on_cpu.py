"""Makes a trainer rank on a CPU run Transformer Engine's own modules, over stand-ins for their kernels."""

import sys
from contextlib import nullcontext

import torch
import transformer_engine.pytorch
import transformer_engine_torch
from transformer_engine.pytorch.triton import permutation

from nemo_ext.compat import megatron_on_cpu
from tests.image.stand_ins import leaf_kernels
from tests.image.stand_ins.binding import H100, modules_of, replace_kernels

_OFFLOADING = "megatron.core.optimizer.cpu_offloading.hybrid_optimizer"


def install():
    """Call it before the rank joins the others."""
    replace_kernels(transformer_engine_torch, leaf_kernels.CUDA_KERNELS)
    replace_kernels(permutation, leaf_kernels.TRITON_KERNELS)
    megatron_on_cpu.avoid_transformer_engine = lambda: None

    real_canonicalize = transformer_engine.pytorch.utils.canonicalize_device
    for module in [*modules_of("transformer_engine"), sys.modules[_OFFLOADING]]:
        if vars(module).get("torch") is torch:
            module.torch = _torch_with_an_h100()
        if vars(module).get("canonicalize_device") is real_canonicalize:
            module.canonicalize_device = lambda device: torch.device("meta" if str(device) == "meta" else "cpu")
    torch.Tensor.is_cuda = property(_looks_like_cuda)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.pin_memory = _pinned
    torch.cuda.nvtx.range_push = torch.cuda.nvtx.range_pop = lambda *args: None


def _pinned(tensor):
    copy = tensor.clone()
    copy.is_on_the_host = True
    return copy


def _looks_like_cuda(tensor):
    """To Transformer Engine, and to the optimizer that tells host from GPU by it. All others get the truth."""
    asking = sys._getframe(1).f_globals["__name__"]
    return asking.startswith(("transformer_engine", _OFFLOADING)) and not hasattr(tensor, "is_on_the_host")


def _torch_with_an_h100():
    without_cuda = megatron_on_cpu._torch_without_cuda()
    cuda = megatron_on_cpu._stand_in(
        without_cuda.cuda,
        is_available=lambda: True,
        current_device=lambda: 0,
        device=lambda device: nullcontext(),
        get_device_properties=lambda device=None: H100,
        get_device_capability=lambda device=None: (H100.major, H100.minor),
    )
    factories = {name: _on_the_cpu(getattr(torch, name)) for name in megatron_on_cpu._FACTORIES}
    return megatron_on_cpu._stand_in(without_cuda, cuda=cuda, **factories)


def _on_the_cpu(factory):
    def make(*args, device=None, pin_memory=False, **kwargs):
        return factory(*args, device="meta" if str(device) == "meta" else "cpu", **kwargs)

    return make
