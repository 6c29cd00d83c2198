"""A linear layer's bias gradient. PyTorch sums a tall matrix at a fraction of the memory's speed."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor, nn

from models.detector.kernels.early import starts_early, wait_for_turn

ROWS, BLOCK, PARTS = 64, 64, 128


@starts_early
@triton.jit(do_not_specialize=["count"])
def _sum_rows(
    x: tl.tensor, partial: tl.tensor, count: tl.tensor, width: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    tile = tl.program_id(1)
    while tile < tl.cdiv(count, ROWS):
        row = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
        total += tl.load(x + row * width + column, (row < count) & (column < width), 0.0).to(tl.float32)
        tile += tl.num_programs(1)
    tl.store(partial + tl.program_id(1) * width + column, tl.sum(total, 0), column < width)


def sum_rows(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of a contiguous tensor over every axis but the last."""
    width = x.shape[-1]
    count, blocks = x.numel() // width, triton.cdiv(width, BLOCK)
    parts = min(PARTS, triton.cdiv(count, ROWS))
    partial, total = x.new_empty(parts, width, dtype=torch.float32), x.new_empty(width, dtype=dtype)
    _sum_rows[(blocks, parts)](x, partial, count, width, ROWS, BLOCK)
    _sum_rows[(blocks, 1)](partial, total, parts, width, ROWS, BLOCK)
    return total


class _BiasGradient(torch.autograd.Function):
    """Passes on an output that already has the bias in it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, bias: Tensor) -> Tensor:
        ctx.dtype = bias.dtype
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        gradient = gradient.contiguous()
        return gradient, sum_rows(gradient, ctx.dtype)


def fused_linear(layer: nn.Linear, x: Tensor) -> Tensor:
    return _BiasGradient.apply(F.linear(x, layer.weight, layer.bias.detach()), layer.bias)
