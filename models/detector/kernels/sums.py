"""Sums of slices and of mixed precisions, which PyTorch adds one value at a time."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.detector.kernels.early import starts_early, wait_for_turn

TILE = 2048


@starts_early
@triton.jit(do_not_specialize=["count", "blocks"])
def _add(
    first: tl.tensor, second: tl.tensor, total: tl.tensor, copy: tl.tensor, first_stride: tl.tensor,
    second_stride: tl.tensor, stride: tl.tensor, count: tl.tensor, blocks: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    row = (tl.program_id(0) // blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    value = tl.load(first + row * first_stride + column, row < count).to(tl.float32)
    result = value
    if second is not None:
        result += tl.load(second + row * second_stride + column, row < count).to(tl.float32)
    tl.store(total + row * stride + column, result, row < count)
    if copy is not None:
        tl.store(copy + row * stride + column, value, row < count)


def _rows(x: Tensor) -> Tensor:
    rows = x.flatten(0, -2)
    if rows.stride(1) == 1:
        return rows
    return rows.contiguous()


def add_into(total: Tensor, first: Tensor, second: Tensor | None = None, copy: Tensor | None = None) -> None:
    """Any may be a slice along the last axis. `copy` is laid out as `total` is, and gets `first`."""
    width = total.shape[-1]
    total, first = total.view(-1, width), _rows(first)
    second_stride = 0
    if second is not None:
        second = _rows(second)
        second_stride = second.stride(0)
    block = math.gcd(width, 256)
    rows, blocks = TILE // block, width // block
    strides = first.stride(0), second_stride, total.stride(0)
    grid = (triton.cdiv(len(total), rows) * blocks,)
    _add[grid](first, second, total, copy, *strides, len(total), blocks, rows, block)


class _Round(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, addend: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ctx.dtype = x.dtype
        rounded, summed = (x.new_empty(x.shape, dtype=dtype) for _ in range(2))
        add_into(summed, x, addend, copy=rounded)
        return rounded, summed

    @staticmethod
    def backward(ctx: Any, d_rounded: Tensor, d_summed: Tensor) -> tuple[Tensor, Tensor | None, None]:
        dx = d_rounded.new_empty(d_rounded.shape, dtype=ctx.dtype)
        add_into(dx, d_rounded, d_summed)
        if not ctx.needs_input_grad[1]:
            return dx, None, None
        return dx, d_summed, None


def fused_round(x: Tensor, addend: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """`x` and `x + addend`, each rounded once to `dtype`."""
    return _Round.apply(x, addend, dtype)
