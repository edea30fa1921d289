"""The gated delta rule over a tree, against its definition one token at a time along each path."""

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.commands.selftest.attention import example_pack
from nemo_ext.commands.selftest.check import Check, within
from nemo_ext.config.shape import DeltaNet
from nemo_ext.models.kernels import delta_rule
from nemo_ext.models.kernels.recurrence import Heads, Recurrence
from nemo_ext.packing.recurrence import segment_paths
from nemo_ext.packing.tree import Pack

RELEASED_HEADS = DeltaNet(key_heads=2, value_heads=4, key_size=128, value_size=128, taps=4)  # fewer of them


def by_definition(shape: DeltaNet, pack: Pack, inputs: list[Tensor]) -> Tensor:
    """[tokens, value heads, value size]. Nothing is shared between paths."""
    mixed, gates, filters, log_rate, step_bias = inputs
    outputs = []
    for path, shared in segment_paths(pack):
        history = F.pad(mixed[path].T, (shape.taps - 1, 0))
        convolved = F.silu(F.conv1d(history, filters[:, None], groups=len(filters))).T
        query, key, value = convolved.split(shape.convolved, dim=1)
        query, key = (_unit_heads(each, shape) for each in (query, key))
        value = value.unflatten(1, (shape.value_heads, -1))
        strength, step = gates[path].chunk(2, dim=1)
        strength, decay = strength.sigmoid(), (-log_rate.exp() * F.softplus(step + step_bias)).exp()

        state = mixed.new_zeros(shape.value_heads, shape.key_size, shape.value_size)
        for token in range(len(path)):
            state = decay[token, :, None, None] * state
            error = value[token] - torch.einsum("hk,hkv->hv", key[token], state)
            state = state + torch.einsum("h,hk,hv->hkv", strength[token], key[token], error)
            if token >= shared:
                outputs.append(torch.einsum("hk,hkv->hv", query[token], state) / shape.key_size**0.5)
    return torch.stack(outputs)


def _unit_heads(values: Tensor, shape: DeltaNet) -> Tensor:
    heads = values.unflatten(1, (shape.key_heads, -1)).repeat_interleave(shape.value_heads // shape.key_heads, dim=1)
    return heads / (heads.square().sum(-1, keepdim=True) + 1e-6).sqrt()


def recurrence_errors(
    rule: delta_rule.Rule, shape: DeltaNet, pack: Pack, device: torch.device, dtype: torch.dtype
) -> tuple[float, float]:
    """The relative error of the output, and the worst of the gradients'. The heads forget slowly."""
    generator = torch.Generator().manual_seed(0)
    tokens, channels = len(pack.token_ids), sum(shape.convolved)
    sizes = [(tokens, channels), (tokens, 2 * shape.value_heads), (channels, shape.taps), *[(shape.value_heads,)] * 2]
    drawn = [torch.randn(size, generator=generator) for size in sizes]
    drawn[3] -= 4
    exact = [tensor.to(dtype).double().requires_grad_() for tensor in drawn]
    ours = [tensor.to(device, dtype).requires_grad_() for tensor in drawn]

    expected = by_definition(shape, pack, exact)
    actual, _ = Heads(shape, *ours[2:]).over_tree(ours[0], ours[1], Recurrence(pack, shape.taps, device), rule)
    weights = torch.randn(expected.shape, generator=generator)
    for output in (expected, actual):
        (output * weights.to(output.device)).sum().backward()

    def error(got: Tensor | None, want: Tensor | None) -> float:
        assert got is not None and want is not None
        return float((got.detach().cpu() - want.detach()).norm() / want.detach().norm())

    gradients = torch.tensor([error(got.grad, want.grad) for got, want in zip(ours, exact, strict=True)])
    return error(actual, expected), float(gradients.max())


def check_recurrence(part: str, name: str) -> Check:
    """`name` is a rule's."""
    device, dtype, limit = ("cuda", torch.bfloat16, 3e-2) if name == "fla" else ("cpu", torch.float32, 1e-5)
    rule = getattr(delta_rule, name)
    forward, backward = recurrence_errors(rule, RELEASED_HEADS, example_pack(), torch.device(device), dtype)
    return within(part, {"forward": (forward, limit), "backward": (backward, limit)})
