"""Kernels that touch the fp32 weights: casting them, accumulating their gradients and updating them."""

import functools
import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.tuned.plain import gradient_norm
from models.micropllm.tuned.weights import Matrix, Span
from models.runtime.training import MAX_GRAD_NORM


@triton.jit
def _cast_weights(
    weight: tl.tensor,
    gain: tl.tensor | None,
    order: tl.tensor | None,
    cast: tl.tensor,
    layer_stride: int,
    K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    source = row if order is None else tl.load(order + row)
    values = tl.load(weight + layer * layer_stride + source * K + columns, columns < K)
    if gain is not None:
        values *= tl.load(gain + layer * layer_stride + columns, columns < K)
    tl.store(cast + (layer * tl.num_programs(0) + row) * K + columns, values, columns < K)


def cast_weights(stack: Matrix) -> None:
    layers, rows, columns = stack.weight.shape
    block = triton.next_power_of_2(columns)
    _cast_weights[(rows, layers)](
        stack.weight, stack.gain, stack.order, stack.cast, stack.weight.stride(0), columns, block
    )


@triton.jit
def accumulate_tile(
    d_cast: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    weight: tl.tensor,
    grad: tl.tensor,
    gain: tl.tensor | None,
    gain_grad: tl.tensor | None,
    order: tl.tensor | None,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    """Take a tile of the cast matrix's gradient back through the order and the gain."""
    inside = columns < K
    exists = (rows < N)[:, None] & inside[None, :]
    if order is not None:
        rows = tl.load(order + rows, rows < N).to(tl.int32)
    at = rows[:, None] * K + columns[None, :]
    if gain is not None:
        d_gain = tl.sum(d_cast * tl.load(weight + at, exists, other=0), 0)
        tl.atomic_add(gain_grad + columns, d_gain, inside, sem="relaxed")
        d_cast *= tl.load(gain + columns, inside)[None, :]
    # No other program adds here. An atomic is used as it needs no registers for the old values.
    tl.atomic_add(grad + at, d_cast, exists, sem="relaxed")


@triton.jit
def _add_gradient(
    d_cast: tl.tensor,
    scale: tl.tensor | None,
    weight: tl.tensor,
    grad: tl.tensor,
    gain: tl.tensor | None,
    gain_grad: tl.tensor | None,
    order: tl.tensor | None,
    N: tl.constexpr,
    K: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    exists = (rows < N)[:, None] & (columns < K)[None, :]
    tile = tl.load(d_cast + rows[:, None] * K + columns[None, :], exists, other=0)
    if scale is not None:
        tile *= tl.load(scale)
    accumulate_tile(tile, rows, columns, weight, grad, gain, gain_grad, order, N, K)


def add_gradient(matrix: Matrix, d_cast: Tensor, scale: Tensor | None) -> None:
    rows, columns = d_cast.shape
    _add_gradient[(triton.cdiv(columns, 64), triton.cdiv(rows, 64))](
        d_cast, scale, *matrix_arguments(matrix), 64
    )


def matrix_arguments(matrix: Matrix) -> tuple[Tensor | int | None, ...]:
    return matrix.weight, matrix.grad, matrix.gain, matrix.gain_grad, matrix.order, *matrix.weight.shape


@triton.jit
def _update(
    weights: tl.tensor,
    grad: tl.tensor,
    mean: tl.tensor,
    square: tl.tensor,
    factors: tl.tensor,
    learning_rate: tl.tensor,
    skip: tl.tensor | None,
    count: int,
    weight_decay: float,
    beta1: float,
    BETA2: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    exists = at < count
    clip, first, correction = tl.load(factors), tl.load(factors + 1), tl.load(factors + 2)
    rate = tl.load(learning_rate) * first
    decay = 1 - tl.load(learning_rate) * weight_decay
    if skip is not None and tl.load(skip) != 0:
        # Not once for both cases: a store before the other loads makes the kernel three times as slow.
        tl.store(grad + at, 0.0, exists)
        return
    g = tl.load(grad + at, exists) * clip
    m = beta1 * tl.load(mean + at, exists) + (1 - beta1) * g
    v = BETA2 * tl.load(square + at, exists) + (1 - BETA2) * g * g
    tl.store(
        weights + at,
        decay * tl.load(weights + at, exists) - rate * m / (tl.sqrt(v * correction) + EPS),
        exists,
    )
    tl.store(mean + at, m, exists)
    tl.store(square + at, v, exists)
    tl.store(grad + at, 0.0, exists)


def clip_and_update(
    weights: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    steps: Tensor,
    spans: Sequence[Span],
    skip: Tensor | None = None,
) -> None:
    steps += 1 if skip is None else skip == 0
    clip = (MAX_GRAD_NORM / (gradient_norm(grad) + 1e-6)).clamp(max=1)

    @functools.cache
    def factors(*betas: float) -> Tensor:
        return torch.stack([clip, *(_bias_correction(beta, steps) for beta in betas)])

    block = 1024
    for at, rate, (beta1, beta2), eps, weight_decay in spans:
        count = at.stop - at.start
        _update[(triton.cdiv(count, block),)](
            weights[at], grad[at], mean[at], square[at], factors(beta1, beta2), rate, skip,
            count, float(weight_decay), float(beta1), beta2, eps, block,
        )  # fmt: skip


def _bias_correction(beta: float, steps: Tensor) -> Tensor:
    """1 / (1 - beta ** steps), without the cancellation."""
    if beta == 0:
        return torch.ones_like(steps)
    return -1 / torch.expm1(steps * math.log(beta))
