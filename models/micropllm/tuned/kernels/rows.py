"""Kernels that reduce over each token's row, for RMSNorm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.model import NORM_EPS
from models.micropllm.tuned.portable import split
from models.micropllm.tuned.portable.loss import cross_entropy
from models.micropllm.tuned.portable.split import Split, Stream, parts, read, write

__all__ = ["cross_entropy", "embed", "final_norm_backward", "norm_backward", "norm_factor", "normalise"]


def embed(table: Tensor, ids: Tensor, dtype: torch.dtype) -> tuple[Stream, Tensor, Tensor]:
    return split.embed(table, ids, dtype, normed=False)


@triton.jit
def _norm_factor(
    squares: tl.tensor,
    factors: tl.tensor,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS,), tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(squares + rows * PARTS + part)
    tl.store(factors + rows, tl.rsqrt(total / WIDTH + EPS))


def norm_factor(squares: Tensor, width: int) -> Tensor:
    """RMSNorm's factor for each row, from the sums of squares of its parts."""
    rows, pieces = squares.shape
    factor = squares.new_empty(rows)
    _norm_factor[(rows // 128,)](squares, factor, NORM_EPS, width, pieces, 128)
    return factor


@triton.jit
def _normalise(
    stream: tl.tensor,
    copy: tl.tensor | None,
    factors: tl.tensor,
    normed: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    at, exists = row * WIDTH + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH
    tl.store(normed + at, read(stream, copy, at, exists) * tl.load(factors + row), exists)


def normalise(stream: Stream, x: Tensor, factor: Tensor) -> Tensor:
    rows, width = x.shape
    _normalise[(rows,)](*parts(stream), factor, x, width, triton.next_power_of_2(width))
    return x


@triton.jit
def _norm_backward(
    d_rounded: tl.tensor,
    rounded: tl.tensor,
    factors: tl.tensor,
    d_stream: tl.tensor,
    d_low_before: tl.tensor | None,
    d_low: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    # Last row first: that is what the product before has left in the cache.
    row = tl.num_programs(0) - 1 - tl.program_id(0)
    at, exists = row.to(tl.int64) * WIDTH + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH
    factor = tl.load(factors + row)
    d = tl.load(d_rounded + at, exists, other=0).to(tl.float32)
    x = tl.load(rounded + at, exists, other=0).to(tl.float32)
    total = read(d_stream, d_low_before, at, exists)
    if NORMED:
        total += factor * (d - x * (tl.sum(d * x) / WIDTH))
    else:
        total += d - x * (factor * factor * tl.sum(d * x) / WIDTH)
    write(d_stream, d_low, at, total, exists)


def norm_backward(
    d_rounded: Tensor, rounded: Tensor, factor: Tensor, d_stream: Stream, *, normed: bool = False
) -> Tensor:
    rows, width = rounded.shape
    d_low = torch.empty_like(rounded)
    block = triton.next_power_of_2(width)
    _norm_backward[(rows,)](
        d_rounded, rounded, factor, *parts(d_stream), d_low, width, block, normed, num_warps=2
    )
    if isinstance(d_stream, Split):
        d_stream.copy = d_low
    return d_low


def final_norm_backward(d_normed: Tensor, normed: Tensor, scales: Tensor, d_stream: Stream) -> Tensor:
    """Not `portable`'s, which times its tiles, and would do so in a dry run that launches nothing."""
    return norm_backward(d_normed, normed, scales, d_stream, normed=True)
