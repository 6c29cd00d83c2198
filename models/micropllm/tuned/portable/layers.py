"""The MLP's layers, and the gradients of all weights."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.tuned.portable.loss import LOG2_E
from models.micropllm.tuned.portable.parameters import add_gradient
from models.micropllm.tuned.portable.streams import meanwhile
from models.micropllm.tuned.portable.tiles import covering, tuned
from models.micropllm.tuned.weights import Matrix

_VALUES_AND_WARPS = [(1024, 4), (2048, 4), (4096, 8)]
_LOG2_NORMAL_PEAK = tl.constexpr(-0.5 * math.log2(2 * math.pi))


@triton.jit
def _normal(y: tl.tensor) -> tl.tuple:
    """The normal distribution's share below `y`, and its density there, from one exponential.

    The tail is formula 26.2.17 of Abramowitz and Stegun, whose error is below 7.5e-8. With `erf`, the kernels
    would wait for arithmetic and not for memory.
    """
    density = tl.exp2(y * y * (-0.5 * LOG2_E) + _LOG2_NORMAL_PEAK)
    t = 1 / (1 + 0.2316419 * tl.abs(y))
    series = 0.319381530 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429)))
    tail = density * t * series
    return tl.where(y < 0, tail, 1 - tail), density


@tuned(_VALUES_AND_WARPS, ["count"])
@triton.jit
def _gelu(inputs: tl.tensor, outputs: tl.tensor, count: int, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    y = tl.load(inputs + at, at < count).to(tl.float32)
    below, _ = _normal(y)
    tl.store(outputs + at, y * below, at < count)


def gelu_layer(x: Tensor, factor: Tensor | None, weight: Tensor) -> tuple[Tensor, Tensor]:
    """GELU's input stands for its slope, as that is one tensor fewer to write."""
    y = x @ weight.T
    out = torch.empty_like(y)
    _gelu[covering(y.numel())](y, out, y.numel())
    return out, y


@tuned(_VALUES_AND_WARPS, ["count"], overwrites=["d"])
@triton.jit
def _times_slope(d: tl.tensor, inputs: tl.tensor, count: int, TILE: tl.constexpr) -> None:
    at = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    y = tl.load(inputs + at, at < count).to(tl.float32)
    below, density = _normal(y)
    tl.store(d + at, tl.load(d + at, at < count) * (below + y * density), at < count)


def gelu_backward(d_out: Tensor, weight: Tensor, y: Tensor) -> Tensor:
    d = d_out @ weight
    _times_slope[covering(d.numel())](d, y, d.numel())
    return d


def add_product(total: Tensor, a: Tensor, b: Tensor, *, keep: int = 1) -> None:
    if total.dtype == a.dtype:
        total.addmm_(a, b, beta=keep)
    else:
        torch.addmm(total, a, b, beta=keep, out_dtype=torch.float32, out=total)


def _weight_gradient(matrix: Matrix, d_out: Tensor, x: Tensor) -> None:
    if matrix.gain is None:
        add_product(matrix.grad, d_out.T, x)
        return
    d_cast = torch.empty_like(matrix.grad)
    add_product(d_cast, d_out.T, x, keep=0)
    add_gradient(matrix, d_cast, None)


def weight_gradients(layers: Sequence[tuple[Matrix, Tensor, Tensor]]) -> AbstractContextManager[None]:
    calls = [functools.partial(_weight_gradient, *layer) for layer in reversed(layers)]
    # More streams gain nothing, and cuBLAS keeps a workspace of up to 32 MiB for each.
    return meanwhile(calls, layers[0][1].device, streams=1)
