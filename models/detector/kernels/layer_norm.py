"""Layer norm of a residual sum, plain or gated, with the casts that autocast would put around it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.detector.kernels.bias import sum_rows
from models.detector.kernels.early import starts_early, wait_for_turn

ROWS = 2
FORWARD_ROWS = 4
PARTS = 1536
"""At most this many programs share the backward pass, each summing its rows' part of the norm's gradients."""


@triton.jit
def _tile(
    tile: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Four at a time in either precision, so that a thread holds the same columns of every tensor.
    column = tl.max_contiguous(tl.arange(0, BLOCK), 4)[None, :]
    return row, column, (row < count) & (column < WIDTH)


@triton.jit
def _terms(
    x: tl.tensor, y: tl.tensor, gates: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The two terms of the sum, and the share of each."""
    first = tl.load(x + row * WIDTH + column, inside, 0.0).to(tl.float32)
    second, keep, take = 0.0, 1.0, 1.0
    if y is not None:
        second = tl.load(y + row * WIDTH + column, inside, 0.0).to(tl.float32)
    if gates is not None:
        keep = tl.sigmoid(tl.load(gates + 2 * row * WIDTH + column, inside, 0.0).to(tl.float32))
        take = tl.sigmoid(tl.load(gates + (2 * row + 1) * WIDTH + column, inside, 0.0).to(tl.float32))
    return first, second, keep, take


@triton.jit
def _standardise(
    total: tl.tensor, inside: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, ...]:
    centred = tl.where(inside, total - tl.sum(total, 1, keep_dims=True) / WIDTH, 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / WIDTH + eps)
    return centred * inverse_deviation, inverse_deviation


@starts_early
@triton.jit(do_not_specialize=["count"])
def _norm(
    x: tl.tensor, y: tl.tensor, gates: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor,
    count: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    row, column, inside = _tile(tl.program_id(0), count, WIDTH, BLOCK, ROWS)
    first, second, keep, take = _terms(x, y, gates, row, column, inside, WIDTH)
    normal, _ = _standardise(first * keep + second * take, inside, eps, WIDTH)
    result = normal * tl.load(weight + column, column < WIDTH) + tl.load(bias + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, result, inside)


@starts_early
@triton.jit(do_not_specialize=["count"])
def _norm_backward(
    x: tl.tensor, y: tl.tensor, gates: tl.tensor, weight: tl.tensor, d_out: tl.tensor, dx: tl.tensor,
    dy: tl.tensor, d_gates: tl.tensor, partial: tl.tensor, count: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    d_weight = tl.zeros((ROWS, BLOCK), tl.float32)
    d_bias = tl.zeros((ROWS, BLOCK), tl.float32)
    tile = tl.program_id(0)
    while tile < tl.cdiv(count, ROWS):
        row, column, inside = _tile(tile, count, WIDTH, BLOCK, ROWS)
        first, second, keep, take = _terms(x, y, gates, row, column, inside, WIDTH)
        normal, inverse_deviation = _standardise(first * keep + second * take, inside, eps, WIDTH)
        incoming = tl.load(d_out + row * WIDTH + column, inside, 0.0).to(tl.float32)
        d_weight += incoming * normal
        d_bias += incoming
        d_normal = incoming * tl.load(weight + column, column < WIDTH, 0.0)
        along = tl.sum(d_normal, 1, keep_dims=True) + normal * tl.sum(d_normal * normal, 1, keep_dims=True)
        d_total = (d_normal - along / WIDTH) * inverse_deviation
        tl.store(dx + row * WIDTH + column, d_total * keep, inside)
        if y is not None:
            tl.store(dy + row * WIDTH + column, d_total * take, inside)
        if gates is not None:
            tl.store(d_gates + 2 * row * WIDTH + column, d_total * first * keep * (1 - keep), inside)
            tl.store(d_gates + (2 * row + 1) * WIDTH + column, d_total * second * take * (1 - take), inside)
        tile += tl.num_programs(0)
    columns = tl.arange(0, BLOCK)
    mine = partial + tl.program_id(0) * 2 * WIDTH + columns
    tl.store(mine, tl.sum(d_weight, 0), columns < WIDTH)
    tl.store(mine + WIDTH, tl.sum(d_bias, 0), columns < WIDTH)


def _shape(x: Tensor, eps: float) -> tuple[int, float, int, int]:
    width = x.shape[-1]
    return x.numel() // width, eps, width, triton.next_power_of_2(width)


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        y: Tensor | None,
        gates: Tensor | None,
        weight: Tensor,
        bias: Tensor,
        eps: float,
        dtype: torch.dtype,
    ) -> Tensor:
        out, shape = torch.empty_like(x, dtype=dtype), _shape(x, eps)
        grid = (triton.cdiv(shape[0], FORWARD_ROWS),)
        _norm[grid](x, y, gates, weight, bias, out, *shape, FORWARD_ROWS, num_warps=1)
        ctx.save_for_backward(x, y, gates, weight)
        ctx.shape = shape
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, weight = ctx.saved_tensors
        gradients = [None if part is None else torch.empty_like(part) for part in inputs]
        parts = min(PARTS, triton.cdiv(ctx.shape[0], ROWS))
        partial = weight.new_empty(parts, 2 * len(weight))
        _norm_backward[(parts,)](
            *inputs, weight, gradient.contiguous(), *gradients, partial, *ctx.shape, ROWS, num_warps=1
        )
        return *gradients, *sum_rows(partial, weight.dtype).chunk(2), None, None


def fused_norm(
    x: Tensor,
    y: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    """What `ResidualNorm` does."""
    inputs = (None if part is None else part.contiguous() for part in (x, y, gates))
    return _Norm.apply(*inputs, weight, bias, eps, dtype)
