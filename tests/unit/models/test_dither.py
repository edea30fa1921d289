"""Dithered rounding, which keeps small changes to bf16 weights."""

import pytest
import torch

from nemo_ext.models.dither import dithered, dithered_sum
from tests.support.refit import whole


@pytest.mark.parametrize("steps_of_bf16", [0.01, 0.3, -0.01, -0.7])
def test_dithering_keeps_a_change_on_average_and_moves_no_weight_by_more_than_one_step(steps_of_bf16):
    base = (1.25 + torch.rand(8, 256, 512, generator=torch.Generator().manual_seed(0)) / 2).bfloat16()
    base[::2] *= -1
    step = 2**-7
    change = dithered(base.float() + steps_of_bf16 * step, torch.bfloat16, "w", whole(base)).float() - base.float()
    assert float(change.mean()) == pytest.approx(steps_of_bf16 * step, rel=0.05) and change.abs().max() == step
    assert torch.equal(dithered(base.float(), torch.bfloat16, "w", whole(base)), base)


def test_a_small_term_survives_being_added_to_bf16_outputs_and_so_does_a_nan():
    outputs = torch.randn(512, 512, generator=torch.Generator().manual_seed(0)).bfloat16().requires_grad_()
    change = (outputs.detach().abs() * 2e-4).requires_grad_()
    assert torch.equal(outputs + 2 * change, outputs)
    summed = dithered_sum(outputs, change, 2.0)
    assert float((summed.float() - outputs.float()).sum() / change.float().sum()) == pytest.approx(2, rel=0.05)
    assert [float(each.mean()) for each in torch.autograd.grad(summed.sum(), (outputs, change))] == [1, 2]
    assert torch.equal(dithered_sum(outputs, 0 * change, 2.0), outputs)
    cudas_nan = torch.full((100,), 0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    assert dithered(cudas_nan, torch.bfloat16, "w", whole(cudas_nan)).isnan().all()


def test_an_elements_rounding_depends_on_its_name_and_place_alone():
    values, part = torch.randn(40, 60, generator=torch.Generator().manual_seed(0)), (slice(7, 20), slice(31, 60))
    rounded = dithered(values, torch.bfloat16, "w", whole(values))
    assert torch.equal(dithered(values[part], torch.bfloat16, "w", part), rounded[part])
    assert not torch.equal(dithered(values, torch.bfloat16, "v", whole(values)), rounded)
