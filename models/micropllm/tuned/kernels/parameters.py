"""The weights' gradients, accumulated in fp32 inside their products."""

import functools
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager

import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from models.micropllm.tuned.portable.parameters import (
    accumulate_tile,
    add_gradient,
    cast_weights,
    clip_and_update,
    matrix_arguments,
)
from models.micropllm.tuned.portable.streams import meanwhile
from models.micropllm.tuned.weights import Matrix

__all__ = ["add_gradient", "cast_weights", "clip_and_update", "weight_gradient", "weight_gradients"]


@triton.jit
def _weight_gradient(
    d_out: tl.tensor_descriptor,
    x: tl.tensor_descriptor,
    tokens: int,
    weight: tl.tensor,
    grad: tl.tensor,
    gain: tl.tensor | None,
    gain_grad: tl.tensor | None,
    order: tl.tensor | None,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    DEPTH: tl.constexpr = x.block_shape[0]
    ROWS: tl.constexpr = d_out.block_shape[1]
    COLUMNS: tl.constexpr = x.block_shape[1]
    row, column = tl.program_id(1) * ROWS, tl.program_id(0) * COLUMNS
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for token in range(0, tokens, DEPTH):
        total = tl.dot(d_out.load([token, row]).T, x.load([token, column]), total)
    rows, columns = row + tl.arange(0, ROWS), column + tl.arange(0, COLUMNS // 2)
    left, right = total.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1).split()
    accumulate_tile(left, rows, columns, weight, grad, gain, gain_grad, order, N, K)
    accumulate_tile(right, rows, columns + COLUMNS // 2, weight, grad, gain, gain_grad, order, N, K)


def weight_gradients(layers: Sequence[tuple[Matrix, Tensor, Tensor]]) -> AbstractContextManager[None]:
    """Each has few tiles and a long sum. Side by side, a block's six fill the GPU with no split sums."""
    calls = [functools.partial(weight_gradient, *layer) for layer in reversed(layers)]
    # A product needs whole multiprocessors, which the main stream's small programs must not keep from it.
    return meanwhile(calls, layers[0][1].device, streams=len(calls), urgent=True)


def weight_gradient(matrix: Matrix, d_out: Tensor, x: Tensor) -> None:
    rows, columns = matrix.weight.shape
    m, n, k = 128, math.gcd(256, columns), 64
    _weight_gradient[(columns // n, rows // m)](
        TensorDescriptor.from_tensor(d_out, [k, m]),
        TensorDescriptor.from_tensor(x, [k, n]),
        len(x),
        *matrix_arguments(matrix),
        num_warps=8,
        num_stages=4,
    )
