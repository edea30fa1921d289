"""Checks the attention back ends on a prefix tree against dense masked attention, at released models' head sizes."""

import numpy as np
import torch
from torch import Tensor

from nemo_ext.commands.selftest.check import Check, within
from nemo_ext.core.trajectory import Trajectory
from nemo_ext.models.kernels.attention import Segments, TransformerEngineAttention, flash, sdpa, tree_attention
from nemo_ext.packing.planner import Planner
from nemo_ext.packing.tree import Pack

HEADS, KV_HEADS, HEAD_SIZE = 32, 4, 128


def example_pack() -> Pack:
    """Returns a small micro-batch, packed as a prefix tree, for testing kernels.

    It has long and short shared prefixes, and one sequence that shares nothing.
    """
    prompt = list(range(140))
    rows = [[*prompt, 1, 2, 3, 4], [*prompt, 1, 2, 5, 6, 7], [*prompt, 8, 9], [0, 1, *prompt[50:]], [7, 8, 9, 10]]
    batch = [Trajectory(np.array(row), np.arange(len(row)) > 0) for row in rows]
    [[pack]] = Planner(lambda trajectory: np.arange(len(trajectory))[None], 1000).plan(batch, range(len(batch)))
    return pack


def random_heads(pack: Pack) -> list[Tensor]:
    """Returns random float64 queries, keys and values for the tokens of a packed micro-batch, from a fixed seed."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(pack.token_ids), heads, HEAD_SIZE) for heads in (HEADS, KV_HEADS, KV_HEADS)]
    return [torch.randn(shape, dtype=torch.float64, generator=generator, requires_grad=True) for shape in shapes]


def dense_attention(query: Tensor, key: Tensor, value: Tensor, pack: Pack) -> Tensor:
    """Computes reference attention from the full score matrix.

    Each token sees itself and its ancestors in `pack`, a micro-batch that is packed as a prefix tree.
    """
    sees = torch.zeros(len(query), len(query), dtype=torch.bool)
    for path in map(pack.path, range(len(pack.members))):
        for depth, row in enumerate(path):
            sees[row, path[: depth + 1]] = True
    key, value = (tensor.repeat_interleave(HEADS // KV_HEADS, dim=1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / HEAD_SIZE**0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~sees, -torch.inf).softmax(-1), value)


def check_attention(part: str, name: str) -> Check:
    """Compares the output and gradients of the attention back end `name` with those of dense attention in float64."""
    device = torch.device("cpu" if name == "sdpa" else "cuda")
    dtype, limit = (torch.float32, 1e-5) if name == "sdpa" else (torch.bfloat16, 2e-2)
    backend = {"sdpa": sdpa, "flash": flash}.get(name) or TransformerEngineAttention(HEADS, KV_HEADS, HEAD_SIZE)
    pack = example_pack()
    exact = random_heads(pack)
    query, key, value = ours = [tensor.detach().to(device, dtype).requires_grad_() for tensor in exact]
    expected = dense_attention(exact[0], exact[1], exact[2], pack)
    actual = tree_attention(query, key, value, Segments.of(pack, device), backend)
    for output in (expected, actual):
        output.float().sin().sum().backward()

    def error(got: Tensor | None, reference: Tensor | None) -> float:
        assert got is not None and reference is not None
        return float((got.detach().cpu() - reference.detach()).norm() / reference.detach().norm())

    backward = float(np.max([error(got.grad, reference.grad) for got, reference in zip(ours, exact, strict=True)]))
    return within(part, {"forward": (error(actual, expected), limit), "backward": (backward, limit)})
