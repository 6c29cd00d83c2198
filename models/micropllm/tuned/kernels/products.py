"""Matrix products with the following elementwise work done on the accumulator."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from models.micropllm.model import Config
from models.micropllm.tuned.kernels.common import LOG2_E, frequencies, rotate_by, tiles

T = dict(qkv=(128, 128, 64, 4, 3, 0), gelu=(128, 128, 64, 8, 3, 0), gelub=(128, 128, 64, 8, 3, 0))


@triton.jit
def _product(
    a: tl.tensor_descriptor, b: tl.tensor_descriptor, tile, N: tl.constexpr, K: tl.constexpr, TRANSPOSED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's tile of a @ b, or of a @ b.T, and its first row and column."""
    ROWS: tl.constexpr = a.block_shape[0]
    DEPTH: tl.constexpr = a.block_shape[1]
    COLUMNS: tl.constexpr = b.block_shape[0] if TRANSPOSED else b.block_shape[1]
    row = tile // (N // COLUMNS) * ROWS
    column = tile % (N // COLUMNS) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for k in range(0, K, DEPTH):
        right = b.load([column, k]).T if TRANSPOSED else b.load([k, column])
        total = tl.dot(a.load([row, k]), right, total)
    return total, row, column


@triton.jit
def _project_qkv(x, weight, qkv, n, TIME: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr, P: tl.constexpr) -> None:
    if P:
        for tile in tl.range(tl.program_id(0), n, P, flatten=True):
            _q(x, weight, qkv, tile, TIME, WIDTH, HEAD)
    else:
        _q(x, weight, qkv, tl.program_id(0), TIME, WIDTH, HEAD)

@triton.jit
def _q(x, weight, qkv, tile, TIME: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr):
    y, row, column = _product(x, weight, tile, 3 * WIDTH, WIDTH, True)
    if column < 2 * WIDTH:
        positions, pairs = row % TIME + tl.arange(0, y.shape[0]), column // 2 + tl.arange(0, y.shape[1] // 2)
        y = rotate_by(y, positions[:, None] * frequencies(pairs, HEAD)[None, :])
    qkv.store([row, column], y.to(qkv.dtype))


def project_qkv(x: Tensor, weight: Tensor, config: Config, time: int) -> Tensor:
    m, n, k, warps, stages, p = T["qkv"]
    qkv = x.new_empty(len(x), len(weight))
    count = qkv.numel() // (m * n)
    _project_qkv[(p or count,)](
        tiles(x, m, k), tiles(weight, n, k), tiles(qkv, m, n), count, time, config.width, config.head_size, p, num_warps=warps, num_stages=stages, maxnreg=128 if (warps, n, p) == (8, 128, 0) else None
    )
    return qkv


@triton.jit
def _gelu(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Exact GELU and its slope, which share one exponential.

    The normal tail is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8.
    """
    density = 0.3989422804 * tl.exp2(x * x * (-0.5 * LOG2_E))
    t = libdevice.fast_dividef(1.0, 1 + 0.2316419 * tl.abs(x))
    tail = density * t * (0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
    below = tl.where(x < 0, tail, 1 - tail)
    return x * below, below + x * density


@triton.jit
def _gelu_layer(x, weight, out, slope, n, N: tl.constexpr, K: tl.constexpr, P: tl.constexpr) -> None:
    if P:
        for tile in tl.range(tl.program_id(0), n, P, flatten=True):
            _g(x, weight, out, slope, tile, N, K)
    else:
        _g(x, weight, out, slope, tl.program_id(0), N, K)

@triton.jit
def _g(x, weight, out, slope, tile, N: tl.constexpr, K: tl.constexpr) -> None:
    y, row, column = _product(x, weight, tile, N, K, True)
    y, d = _gelu(y)
    out.store([row, column], y.to(out.dtype))
    slope.store([row, column], d.to(out.dtype))


def gelu_layer(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    m, n, k, warps, stages, p = T["gelu"]
    out, slope = (x.new_empty(len(x), len(weight)) for _ in range(2))
    count = out.numel() // (m * n)
    _gelu_layer[(p or count,)](
        tiles(x, m, k), tiles(weight, n, k), tiles(out, m, n), tiles(slope, m, n), count, *weight.shape, p, num_warps=warps, num_stages=stages, maxnreg=128 if (warps, n, p) == (8, 128, 0) else None
    )
    return out, slope


@triton.jit
def _gelu_backward(d_out, weight, slope, d_in, n, K: tl.constexpr, N: tl.constexpr, P: tl.constexpr) -> None:
    if P:
        for tile in tl.range(tl.program_id(0), n, P, flatten=True):
            _gb(d_out, weight, slope, d_in, tile, K, N)
    else:
        _gb(d_out, weight, slope, d_in, tl.program_id(0), K, N)

@triton.jit
def _gb(d_out, weight, slope, d_in, tile, K: tl.constexpr, N: tl.constexpr) -> None:
    d, row, column = _product(d_out, weight, tile, N, K, False)
    d_in.store([row, column], (d * slope.load([row, column])).to(d_in.dtype))


def gelu_backward(d_out: Tensor, weight: Tensor, slope: Tensor) -> Tensor:
    m, n, k, warps, stages, p = T["gelub"]
    d_in = torch.empty_like(slope)
    count = d_in.numel() // (m * n)
    _gelu_backward[(p or count,)](
        tiles(d_out, m, k), tiles(weight, k, n), tiles(slope, m, n), tiles(d_in, m, n), count, *weight.shape, p, num_warps=warps, num_stages=stages, maxnreg=128 if (warps, n, p) == (8, 128, 0) else None
    )
    return d_in


def add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    torch.addmm(total, a, b, out_dtype=torch.float32, out=total)
