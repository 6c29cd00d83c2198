"""A block's matrix products, each with the elementwise work around it done on the accumulator."""

import math

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.extra import libdevice

from models.micropllm.model import Config
from models.micropllm.tuned import plain
from models.micropllm.tuned.kernels import matmul, rows, warps
from models.micropllm.tuned.kernels.matmul import COLUMNS
from models.micropllm.tuned.kernels.warps import LOG2_E
from models.micropllm.tuned.portable.layers import add_product
from models.micropllm.tuned.portable.split import Split, Stream, joined, rest_of

_LOG2_NORMAL_PEAK = gl.constexpr(-0.5 * math.log2(2 * math.pi))


@gluon.jit
def _row_factors(arguments: gl.tuple, row: gl.tensor, column: gl.tensor, N: gl.constexpr) -> gl.tuple:
    """Start from zero, and fetch the rows' factors if the first argument has any."""
    factors = 1.0 if arguments[0] is None else gl.load(arguments[0] + warps.rows(row, COLUMNS))[:, None]
    return warps.zeros(COLUMNS), factors


@gluon.jit
def _store(
    y: gl.tensor,
    factors: gl.tensor,
    arguments: gl.tuple,
    targets: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    N: gl.constexpr,
) -> None:
    matmul.write(targets, row, column, (y,))


def product(a: Tensor, b: Tensor) -> Tensor:
    out = a.new_empty(len(a), b.shape[1])
    matmul.launch(a, b, _row_factors, _store, [out], (None,))
    return out


@gluon.jit
def _rope(
    y: gl.tensor,
    factors: gl.tensor,
    arguments: gl.tuple,
    targets: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    N: gl.constexpr,
) -> None:
    y *= factors
    if column < N // 3 * 2:  # queries and keys
        y = warps.rotate(y, row % arguments[1], column, arguments[2], 1)
    matmul.write(targets, row, column, (y,))


def project_qkv(x: Tensor, factor: Tensor, weight: Tensor, config: Config) -> Tensor:
    qkv = x.new_empty(len(x), len(weight))
    arguments = factor, gl.constexpr(config.context), gl.constexpr(config.head_size)
    matmul.launch(x, weight.T, _row_factors, _rope, [qkv], arguments)
    return qkv


@gluon.jit
def _gelu_and_slope(y: gl.tensor) -> gl.tuple:
    """GELU and its slope, which share one exponential.

    The normal tail is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8.
    """
    density = gl.exp2(y * y * (-0.5 * LOG2_E) + _LOG2_NORMAL_PEAK)
    t = libdevice.fast_dividef(1.0, 1 + 0.2316419 * gl.abs(y))
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    below = gl.where(y < 0, tail, 1 - tail)
    return y * below, below + y * density


@gluon.jit
def _gelu(
    y: gl.tensor,
    factors: gl.tensor,
    arguments: gl.tuple,
    targets: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    N: gl.constexpr,
) -> None:
    # Element by element: whole tiles of intermediate values do not fit in the registers.
    out, slope = gl.map_elementwise(_gelu_and_slope, y * factors)
    matmul.write(targets, row, column, (out, slope * factors))


def gelu_layer(x: Tensor, factor: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    out, slope = (x.new_empty(len(x), len(weight)) for _ in range(2))
    matmul.launch(x, weight.T, _row_factors, _gelu, [out, slope], (factor,))
    return out, slope


@gluon.jit
def _times_slope(total: gl.tensor, inputs: gl.tuple) -> gl.tensor:
    return total * inputs[0]


def gelu_backward(d_out: Tensor, weight: Tensor, slope: Tensor) -> Tensor:
    d_in = torch.empty_like(slope)
    matmul.launch(d_out, weight, _row_factors, _store, [d_in], (None,), [slope], _times_slope)
    return d_in


@gluon.jit
def _plus_stream(total: gl.tensor, inputs: gl.tuple) -> gl.tensor:
    return total + joined(inputs[0], inputs[1])


@gluon.jit
def _write_stream(
    y: gl.tensor,
    factors: gl.tensor,
    arguments: gl.tuple,
    targets: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    N: gl.constexpr,
) -> None:
    matmul.write_sums(arguments[1], row, column, y * y, N)
    copy = y.to(gl.bfloat16)
    matmul.write(targets, row, column, (copy, rest_of(y, copy)))


def add_to_stream(stream: Stream, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    if not isinstance(stream, Split):  # a caller's own, in fp32
        add_product(stream, x, weight.T)
        return plain.round_stream(stream, x.dtype)
    before, squares = (stream.copy, stream.rest), matmul.parts_for(stream.copy)
    stream.copy = torch.empty_like(stream.copy)
    after = stream.copy, stream.rest
    matmul.launch(x, weight.T, _row_factors, _write_stream, after, (None, squares), before, _plus_stream)
    return stream.copy, rows.norm_factor(squares, len(weight))
