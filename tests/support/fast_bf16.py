"""Speeds up bf16 matrix products in tests of models with real widths or vocabularies."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


class FastBf16Products(TorchDispatchMode):
    """A context in which bf16 matrices are multiplied in fp32 and the result is rounded once, as a GPU does.

    On a CPU without bf16 instructions, PyTorch's own kernels take 3 to 35 times as long.
    """

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation in _PRODUCTS and all(each.dtype == torch.bfloat16 for each in args):
            return operation(*(each.float() for each in args), **kwargs or {}).bfloat16()
        return operation(*args, **kwargs or {})
