"""Triton kernels for the clipped policy loss of GRPO, GSPO and related algorithms, with one program per answer."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.algorithms.losses import MAX_LOG_RATIO, Targets
from nemo_ext.config.algorithm import AlgorithmSettings
from nemo_ext.core.token_columns import ADVANTAGES, ANSWER_INDEX

BLOCK = 1024
_MAX_LOG_RATIO = tl.constexpr(MAX_LOG_RATIO)


@triton.jit
def _mean_of_answer(values: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the mean of `values[first:end]`, which are the tokens of one answer."""
    total, start = tl.zeros((BLOCK,), tl.float32), first
    while start < end:
        token = start + tl.arange(0, BLOCK)
        total += tl.load(values + token, token < end, other=0.0)
        start += BLOCK
    return tl.sum(total) / (end - first).to(tl.float32)


@triton.jit
def objective_kernel(
    logprobs: tl.tensor,
    log_ratios: tl.tensor,
    advantages: tl.tensor,
    offsets: tl.tensor,
    losses: tl.tensor,
    slopes: tl.tensor,
    clipped: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    dual: tl.tensor,
    BY_ANSWER: tl.constexpr,
    CLIPS_WEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes the clipped policy loss for each token of one answer, with its derivative and whether it was clipped.

    `slopes` receives each loss's derivative with respect to its log-ratio. `low` and `high` bound the ratio, and `dual`
    is the dual-clip bound, or 0 for none. `BY_ANSWER` uses the answer's mean log-ratio for every token. `CLIPS_WEIGHT`
    uses the clipped ratio as a constant weight on the log-prob.
    """
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    if BY_ANSWER:
        mean = _mean_of_answer(log_ratios, start, end, BLOCK)
    while start < end:
        token = start + tl.arange(0, BLOCK)
        inside = token < end
        advantage = tl.load(advantages + token, inside, other=0.0)
        log_ratio = tl.zeros_like(advantage) + mean if BY_ANSWER else tl.load(log_ratios + token, inside, other=0.0)
        ratio = tl.exp(tl.minimum(tl.maximum(log_ratio, -_MAX_LOG_RATIO), _MAX_LOG_RATIO))
        bounded = tl.minimum(tl.maximum(ratio, low), high)
        if CLIPS_WEIGHT:
            is_clipped, slope = bounded != ratio, -advantage * bounded
            loss = slope * tl.load(logprobs + token, inside, other=0.0)
        else:
            plain = -advantage * ratio
            loss = tl.maximum(plain, -advantage * bounded)
            loss = tl.where((advantage < 0) & (dual > 0), tl.minimum(loss, -advantage * dual), loss)
            is_clipped = loss != plain
            slope = tl.where(is_clipped | (tl.abs(log_ratio) > _MAX_LOG_RATIO), 0.0, plain)
        # `tl.minimum` drops NaN, so put it back: an update is skipped only if the NaN reaches the gradient's norm.
        tl.store(losses + token, tl.where(log_ratio == log_ratio, loss, log_ratio), inside)
        tl.store(slopes + token, tl.where(log_ratio == log_ratio, slope, log_ratio), inside)
        tl.store(clipped + token, is_clipped.to(tl.uint8), inside)
        start += BLOCK


@triton.jit
def spread_kernel(gradients: tl.tensor, offsets: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Writes the mean of an answer's gradients to each of its tokens in `out`.

    This is the backward pass of a sequence-level log-ratio, which is the mean over the answer's tokens.
    """
    start, end = tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)
    mean = _mean_of_answer(gradients, start, end, BLOCK)
    while start < end:
        token = start + tl.arange(0, BLOCK)
        tl.store(out + token, tl.zeros((BLOCK,), tl.float32) + mean, token < end)
        start += BLOCK


def triton_objective(
    logprobs: Tensor, old: Tensor, targets: Targets, settings: AlgorithmSettings
) -> tuple[Tensor, Tensor]:
    """Returns each target token's clipped policy loss, and whether it was clipped.

    This is the Triton version of `clipped_loss`. `old` holds the log-probs that the ratio is taken against.
    """
    return _Objective.apply(logprobs.contiguous(), old, targets, settings)


class _Objective(torch.autograd.Function):
    """The autograd function that computes the clipped policy loss with Triton kernels, for `triton_objective`."""

    @staticmethod
    def forward(
        ctx: Any, logprobs: Tensor, old: Tensor, targets: Targets, settings: AlgorithmSettings
    ) -> tuple[Tensor, Tensor]:
        lengths = targets[ANSWER_INDEX].unique_consecutive(return_counts=True)[1]
        offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
        losses, slopes = torch.empty_like(logprobs), torch.empty_like(logprobs)
        clipped = torch.empty_like(logprobs, dtype=torch.uint8)
        if len(lengths):
            objective_kernel[(len(lengths),)](
                *(logprobs, logprobs - old, targets[ADVANTAGES], offsets, losses, slopes, clipped),
                *(1.0 - settings.clip_low, 1.0 + settings.clip_high, float(settings.dual_clip or 0)),
                BY_ANSWER=settings.ratio != "token",
                CLIPS_WEIGHT=settings.clip == "weight",
                BLOCK=BLOCK,
            )
        ctx.save_for_backward(slopes, offsets)
        ctx.spreads = settings.ratio == "sequence" and settings.clip == "objective" and len(lengths) > 0
        return losses, clipped.bool()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        slopes, offsets = ctx.saved_tensors
        gradients = out = grads[0] * slopes
        if ctx.spreads:
            out = torch.empty_like(gradients)
            spread_kernel[(len(offsets) - 1,)](gradients, offsets, out, BLOCK=BLOCK)
        return out, None, None, None
