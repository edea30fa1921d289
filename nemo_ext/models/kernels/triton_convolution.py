"""Triton kernels for Gated DeltaNet's causal convolution and its SiLU, over a micro-batch's prefix tree.

A convolution for flat sequences, such as flash-linear-attention's, needs the tree's tokens copied into that form, and
its output copied again into queries, keys and values. Those copies move more memory than the convolution does. These
kernels read each window's tokens by index, straight from the input projection's output. They use no atomic additions,
so the gradients at a fork are the same in every run.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.models.kernels.windows import Windows

ROWS, COLUMNS = 16, 128  # the tile that a program works on at a time
TILES = 8  # how many tiles of rows a program of the backward pass adds into one partial gradient of the filters


@triton.jit
def _tap(
    inputs: tl.tensor,
    windows: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    tap: tl.constexpr,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Loads, in fp32, the token at the position `tap` of each window in `row`. Before a path's start that is zero."""
    token = tl.load(windows + row * TAPS + tap, row < rows, other=-1)
    exists = (token >= 0)[:, None] & (column < WIDTH)[None, :]
    return tl.load(inputs + token[:, None] * STRIDE + column[None, :], exists, other=0).to(tl.float32)


@triton.jit
def _convolved(
    inputs: tl.tensor,
    filters: tl.tensor,
    windows: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Computes one fp32 tile of the convolution, before its activation."""
    total = tl.zeros((row.shape[0], column.shape[0]), tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(filters + column * TAPS + tap, column < WIDTH, other=0).to(tl.float32)
        total += _tap(inputs, windows, row, column, rows, tap, STRIDE, WIDTH, TAPS) * weights[None, :]
    return total


@triton.jit(do_not_specialize=["rows"])
def convolution_kernel(
    inputs: tl.tensor,
    filters: tl.tensor,
    windows: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes one tile of the activated convolution to `out`, which has a row for each window.

    The rows of `inputs` have `WIDTH` channels, and lie `STRIDE` elements apart.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = _convolved(inputs, filters, windows, row, column, rows, STRIDE, WIDTH, TAPS)
    inside = (row < rows)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + row[:, None] * WIDTH + column[None, :], (total * tl.sigmoid(total)).to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def window_gradient_kernel(
    inputs: tl.tensor,
    filters: tl.tensor,
    windows: tl.tensor,
    gradient: tl.tensor,
    of_windows: tl.tensor,
    of_filters: tl.tensor,
    rows: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TILES: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
) -> None:
    """Takes the output's gradient back through the activation, into `of_windows`, for `TILES` tiles of rows.

    Those rows' part of the filters' gradient goes to `of_filters`, which is [programs, taps, channels].
    """
    column, taps = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, PADDED_TAPS)[:, None]
    sums = tl.zeros((PADDED_TAPS, COLUMNS), tl.float32)
    for tile in range(TILES):
        row = (tl.program_id(0).to(tl.int64) * TILES + tile) * ROWS + tl.arange(0, ROWS)
        place, inside = row[:, None] * WIDTH + column[None, :], (row < rows)[:, None] & (column < WIDTH)[None, :]
        total = _convolved(inputs, filters, windows, row, column, rows, STRIDE, WIDTH, TAPS)
        sigmoid = tl.sigmoid(total)
        of_total = tl.load(gradient + place, inside, other=0).to(tl.float32) * sigmoid * (1 + total * (1 - sigmoid))
        tl.store(of_windows + place, of_total.to(of_windows.dtype.element_ty), inside)
        for tap in tl.static_range(TAPS):
            products = of_total * _tap(inputs, windows, row, column, rows, tap, STRIDE, WIDTH, TAPS)
            sums += tl.where(taps == tap, tl.sum(products, 0)[None, :], 0.0)
    of_filters += (tl.program_id(0) * TAPS + taps) * WIDTH + column[None, :]
    tl.store(of_filters, sums, (taps < TAPS) & (column < WIDTH)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def token_gradient_kernel(
    of_windows: tl.tensor,
    filters: tl.tensor,
    readers: tl.tensor,
    offsets: tl.tensor,
    out: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes one tile of the inputs' gradient to `out`: for each token, a sum over all the windows that read it.

    `Windows` describes `readers` and `offsets`. The rows of `out` lie `STRIDE` elements apart.
    """
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(TAPS):
        weights = tl.load(filters + column * TAPS + tap, column < WIDTH, other=0).to(tl.float32)
        reader = tl.load(offsets + token * TAPS + tap, token < tokens, other=0)
        end = tl.load(offsets + token * TAPS + tap + 1, token < tokens, other=0)
        while tl.max(end - reader) > 0:  # once, except just before a fork
            row = tl.load(readers + reader, reader < end, other=0)
            reads = (reader < end)[:, None] & (column < WIDTH)[None, :]
            of_total = tl.load(of_windows + row[:, None] * WIDTH + column[None, :], reads, other=0)
            total += of_total.to(tl.float32) * weights[None, :]
            reader += 1
    inside = (token < tokens)[:, None] & (column < WIDTH)[None, :]
    tl.store(out + token[:, None] * STRIDE + column[None, :], total.to(out.dtype.element_ty), inside)


def convolve(inputs: Tensor, filters: Tensor, widths: tuple[int, ...], windows: Windows) -> tuple[Tensor, ...]:
    """Returns the SiLU of a causal convolution, for each window, as one contiguous tensor for each of `widths`.

    `inputs` is [tokens, channels], and may be some of the columns of a wider tensor. `filters` is [channels, taps].
    `widths` divides the channels, such as into queries, keys and values.
    """
    assert inputs.stride(1) == 1
    return _Convolution.apply(inputs, filters.contiguous(), widths, windows)


class _Convolution(torch.autograd.Function):
    """The autograd function behind `convolve`, which recomputes the convolution in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, filters: Tensor, widths: tuple[int, ...], windows: Windows
    ) -> tuple[Tensor, ...]:
        ctx.save_for_backward(inputs, filters)
        ctx.widths, ctx.windows = widths, windows
        (rows, taps), outputs = windows.tokens.shape, []
        for own, weights in zip(inputs.split(widths, dim=1), filters.split(widths), strict=True):
            outputs.append(own.new_empty(rows, len(weights)))
            convolution_kernel[triton.cdiv(rows, ROWS), triton.cdiv(len(weights), COLUMNS)](
                own, weights, windows.tokens, outputs[-1], rows, own.stride(0), len(weights), taps, ROWS, COLUMNS
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (inputs, filters), widths, windows = ctx.saved_tensors, ctx.widths, ctx.windows
        (rows, taps), of_inputs, of_filters = windows.tokens.shape, inputs.new_empty(inputs.shape), []
        parts = inputs.split(widths, dim=1), filters.split(widths), gradients, of_inputs.split(widths, dim=1)
        for own, weights, gradient, out in zip(*parts, strict=True):
            width, programs = len(weights), triton.cdiv(rows, ROWS * TILES)
            sizes, columns = (width, taps, ROWS, COLUMNS), triton.cdiv(width, COLUMNS)
            of_windows, sums = own.new_empty(rows, width), own.new_empty(programs, taps, width, dtype=torch.float32)
            window_gradient_kernel[programs, columns](
                *(own, weights, windows.tokens, gradient.contiguous(), of_windows, sums, rows, own.stride(0), *sizes),
                TILES=TILES,
                PADDED_TAPS=triton.next_power_of_2(taps),
            )
            token_gradient_kernel[triton.cdiv(len(out), ROWS), columns](
                of_windows, weights, windows.readers, windows.offsets, out, len(out), out.stride(0), *sizes
            )
            of_filters.append(sums.sum(0).T)
        return of_inputs, torch.cat(of_filters).to(filters.dtype), None, None
