"""A prefix tree with short and long shared parts, and attention over it by the dense definition."""

import torch

from nemo_ext.models.qwen3_vl.positions import mrope_positions
from nemo_ext.packing.planner import Planner
from tests.support.batches import plain


def example_pack():
    prompt = list(range(40))
    batch = [plain(prompt, [50, 51, 52, 53]), plain(prompt, [50, 51, 60, 61, 62]), plain(prompt, [70, 71])]
    batch += [plain([0, 1, 99], list(range(30))), plain([7], [8, 9, 10])]
    [[pack]] = Planner(mrope_positions, 1000).plan(batch, range(len(batch)))
    return pack


def random_heads(pack):
    torch.manual_seed(0)
    return [torch.randn(len(pack.token_ids), heads, 32, dtype=torch.float64, requires_grad=True) for heads in (4, 2, 2)]


def ancestor_mask(pack):
    mask = torch.zeros(len(pack.token_ids), len(pack.token_ids), dtype=torch.bool)
    for member in range(len(pack.members)):
        path = pack.path(member)
        for depth, row in enumerate(path):
            mask[row, path[: depth + 1]] = True
    return mask


def dense_attention(query, key, value, pack):
    key, value = key.repeat_interleave(2, dim=1), value.repeat_interleave(2, dim=1)
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[-1] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~ancestor_mask(pack), -torch.inf).softmax(-1), value)
