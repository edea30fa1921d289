"""The indices with which Gated DeltaNet's Triton convolution reads a prefix tree, forward and backward."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Windows(NamedTuple):
    """The tokens that each window of a causal convolution reads, and the windows that read each token.

    The windows that read token t at position p of the convolution's kernel are `readers[offsets[i] : offsets[i + 1]]`,
    for i = t * taps + p.
    """

    tokens: Tensor  # [windows, taps]: token indices, oldest first, with -1 before the start of a path
    readers: Tensor
    offsets: Tensor  # [tokens * taps + 1]

    @classmethod
    def of(cls, tokens: np.ndarray, size: int, device: torch.device) -> "Windows":
        """Builds the indices for `size` tokens from each window's `tokens`, in which `size` itself means no token."""
        taps = tokens.shape[1]
        reads = (tokens * taps + np.arange(taps)).ravel()  # those of no token sort last, past all offsets
        offsets = np.append(0, np.bincount(reads, minlength=size * taps)[: size * taps].cumsum())
        arrays = np.where(tokens < size, tokens, -1), np.argsort(reads, kind="stable") // taps, offsets
        return cls(*(torch.tensor(array, device=device) for array in arrays))
