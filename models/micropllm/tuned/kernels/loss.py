"""The head's first product with softmax's exponentials on its accumulator, so the logits are never stored.

A row's largest logit is not known until all its tiles are done, so its target's logit is taken off instead.
The exponentials then sum to e to the power of the loss, and bf16 has the range for that.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from models.micropllm.tuned.kernels import matmul, warps
from models.micropllm.tuned.kernels.matmul import COLUMNS
from models.micropllm.tuned.kernels.warps import LOG2_E

# A loss of 62. Beyond it, the products with the sum or its inverse would come near the ends of fp32's range.
_LARGEST_SUM = tl.constexpr(2.0**90)
_IDS_AT_ONCE = tl.constexpr(8)


class Softmax(NamedTuple):
    """The logits' gradient is `unscaled * scales[:, None]`, and `scaled_x` is `x * scales[:, None]`."""

    losses: Tensor
    unscaled: Tensor
    scales: Tensor
    scaled_x: Tensor


def takes_vocabulary(size: int) -> bool:
    return size % COLUMNS.value == 0


def softmax_of_product(x: Tensor, weight: Tensor, targets: Tensor) -> Softmax:
    (rows, width), vocab_size = x.shape, len(weight)
    block = triton.next_power_of_2(width)
    shifts, losses, scales = (x.new_empty(rows, dtype=torch.float32) for _ in range(3))
    _target_logits[(rows,)](x, weight, targets, shifts, vocab_size, width, block)
    unscaled, sums = exponentials(x, weight, targets, shifts)
    found = Softmax(losses, unscaled, scales, torch.empty_like(x))
    parts = sums.shape[1]
    _finish_rows[(rows,)](
        x, weight, targets, shifts, sums, *found,
        vocab_size, width, block, parts, triton.next_power_of_2(parts),
    )  # fmt: skip
    return found


@triton.jit
def _row(matrix: tl.tensor, row: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    columns = tl.arange(0, BLOCK)
    return tl.load(matrix + row.to(tl.int64) * WIDTH + columns, columns < WIDTH, other=0).to(tl.float32)


@triton.jit
def _target_logits(
    x: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    shifts: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Times log2(e). An ignored row's is infinite, which makes its exponentials zero."""
    row = tl.program_id(0)
    target = tl.load(targets + row)
    counted = (target >= 0) & (target < VOCAB)
    logit = tl.sum(_row(x, row, WIDTH, BLOCK) * _row(weight, tl.where(counted, target, 0), WIDTH, BLOCK))
    tl.store(shifts + row, tl.where(counted, logit * LOG2_E, float("inf")))


@gluon.jit
def _shifts(arguments: gl.tuple, row: gl.tensor, column: gl.tensor, N: gl.constexpr) -> gl.tuple:
    rows = warps.rows(row, COLUMNS)
    wanted, shifts = gl.load(arguments[0] + rows).to(gl.int32), gl.load(arguments[1] + rows)
    return warps.zeros(COLUMNS), (wanted[:, None], shifts[:, None])


@gluon.jit
def _exponentiate(
    logits: gl.tensor,
    state: gl.tuple,
    arguments: gl.tuple,
    targets: gl.tuple,
    row: gl.tensor,
    column: gl.tensor,
    N: gl.constexpr,
) -> None:
    wanted, shifts = state
    # The target's own is 1. Computed, its error would swamp the others' sum where the model is sure.
    is_target = warps.columns(column, COLUMNS)[None, :] == wanted
    powers = gl.where(is_target, 0.0, gl.exp2(logits * LOG2_E - shifts))
    matmul.write_sums(arguments[2], row, column, powers, N)
    matmul.write(targets, row, column, (powers,))


def exponentials(x: Tensor, weight: Tensor, targets: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor]:
    """exp(x @ weight.T) / 2 ** shifts with zeros at the targets, and its rows' sums in parts."""
    powers = x.new_empty(len(x), len(weight))
    sums = matmul.parts_for(powers)
    matmul.launch(x, weight.T, _shifts, _exponentiate, [powers], (targets, shifts, sums))
    return powers, sums


@triton.jit
def _log2_logits(
    values: tl.tensor, weight: tl.tensor, ids: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    rows = tl.load(weight + ids.to(tl.int64)[:, None] * WIDTH + columns, columns < WIDTH, other=0)
    return tl.sum(rows * values[None, :], 1) * LOG2_E


@triton.jit
def _redo_row(
    values: tl.tensor,
    weight: tl.tensor,
    powers: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """Slowly, with the largest logit taken off. The sum, and that shift."""
    top, total = -float("inf"), 0.0
    for start in range(0, VOCAB, _IDS_AT_ONCE):
        ids = start + tl.arange(0, _IDS_AT_ONCE)
        top = tl.maximum(top, tl.max(_log2_logits(values, weight, ids, WIDTH, BLOCK)))
    for start in range(0, VOCAB, _IDS_AT_ONCE):
        ids = start + tl.arange(0, _IDS_AT_ONCE)
        some = tl.exp2(_log2_logits(values, weight, ids, WIDTH, BLOCK) - top)
        tl.store(powers + ids, some)
        total += tl.sum(some)
    tl.debug_barrier()  # the target's place is written again, perhaps by another thread
    return total, top


@triton.jit
def _finish_rows(
    x: tl.tensor,
    weight: tl.tensor,
    targets: tl.tensor,
    shifts: tl.tensor,
    sums: tl.tensor,
    losses: tl.tensor,
    unscaled: tl.tensor,
    scales: tl.tensor,
    scaled_x: tl.tensor,
    VOCAB: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTS: tl.constexpr,
    PARTS_BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    target, shift = tl.load(targets + row), tl.load(shifts + row)
    counted = (target >= 0) & (target < VOCAB)
    values = _row(x, row, WIDTH, BLOCK)
    others = tl.sum(_row(sums, row, PARTS, PARTS_BLOCK))
    log2_target = 0.0
    if others > _LARGEST_SUM:  # beside which the target's share is nothing
        others, top = _redo_row(values, weight, unscaled + row * VOCAB, VOCAB, WIDTH, BLOCK)
        log2_target = shift - top
    total = others + tl.exp2(log2_target)
    scale = tl.where(counted, 1 / total, 0.0)
    tl.store(losses + row, (tl.log2(total) - log2_target) / LOG2_E)
    tl.store(unscaled + row * VOCAB + target, -others, counted)
    tl.store(scales + row, scale)
    columns = tl.arange(0, BLOCK)
    tl.store(scaled_x + row * WIDTH + columns, values * scale, columns < WIDTH)
