"""RMSNorm, in one pass with the addition to the residual stream, each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.model import NORM_EPS
from models.micropllm.tuned.portable.split import Split, Stream, parts, read, write
from models.micropllm.tuned.portable.tiles import covering, tuned

_ROWS_AND_WARPS = [(1, 2), (1, 4), (4, 4)]


@triton.jit
def _tile(count: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """Its rows, its elements' places, and which of them exist."""
    # Last rows first: those are what the product before has left in the cache.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE + tl.arange(0, TILE)
    columns = tl.arange(0, BLOCK)[None, :]
    return rows, rows.to(tl.int64)[:, None] * WIDTH + columns, (rows < count)[:, None] & (columns < WIDTH)


@tuned(_ROWS_AND_WARPS, ["count", "WIDTH"], overwrites=["stream"])
@triton.jit
def _add_and_normalise(
    stream: tl.tensor,
    normed_before: tl.tensor | None,
    factors_before: tl.tensor | None,
    addend: tl.tensor,
    normed: tl.tensor,
    factors: tl.tensor,
    count: int,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, at, exists = _tile(count, WIDTH, BLOCK, TILE)
    x = read(stream, normed_before, at, exists)
    if factors_before is not None:
        x *= 1 / tl.load(factors_before + rows, rows < count, other=1)[:, None]
    x += tl.load(addend + at, exists, other=0)
    factor = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + EPS)
    if normed_before is not None:
        write(stream, normed, at, x * factor[:, None], exists)
    else:
        tl.store(normed + at, x * factor[:, None], exists)
        tl.store(stream + at, x, exists)
    tl.store(factors + rows, factor, rows < count)


def add_to_stream(stream: Stream, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    addend = x @ weight.T
    values, normed_before = parts(stream)
    factor_before = stream.factor if isinstance(stream, Split) else None
    count, width = values.shape
    normed, factor = torch.empty_like(addend), values.new_empty(count, dtype=torch.float32)
    block = triton.next_power_of_2(width)
    _add_and_normalise[covering(count)](
        values, normed_before, factor_before, addend, normed, factor, count, NORM_EPS, width, block
    )
    if isinstance(stream, Split):
        stream.copy, stream.factor = normed, factor
    return normed, factor


def normalise(stream: Stream, x: Tensor, factor: Tensor) -> Tensor:
    """The copy is normalised already."""
    return x


@tuned(_ROWS_AND_WARPS, ["count", "WIDTH"], overwrites=["d_stream"])
@triton.jit
def _normalise_backward(
    d_normed: tl.tensor,
    normed: tl.tensor,
    factors: tl.tensor,
    d_stream: tl.tensor,
    d_low_before: tl.tensor | None,
    d_low: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, at, exists = _tile(count, WIDTH, BLOCK, TILE)
    d = tl.load(d_normed + at, exists, other=0).to(tl.float32)
    x = tl.load(normed + at, exists, other=0).to(tl.float32)
    total = read(d_stream, d_low_before, at, exists)
    factor = tl.load(factors + rows, rows < count)
    total += factor[:, None] * (d - x * (tl.sum(d * x, 1) / WIDTH)[:, None])
    write(d_stream, d_low, at, total, exists)


def norm_backward(d_normed: Tensor, normed: Tensor, factor: Tensor, d_stream: Stream) -> Tensor:
    count, width = normed.shape
    d_low = torch.empty_like(normed)
    block = triton.next_power_of_2(width)
    _normalise_backward[covering(count)](
        d_normed, normed, factor, *parts(d_stream), d_low, count, width, block
    )
    if isinstance(d_stream, Split):
        d_stream.copy = d_low
    return d_low
