"""Rounds to FP8 and writes the result twice, by rows and by columns. These need compute capability 8.9."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.tuned import fp8
from models.micropllm.tuned.fp8 import Fp8
from models.micropllm.tuned.portable.loss import LOG2_E, ROW_BLOCK, ROW_WARPS, row_loss

# A byte an element, so each way a tile's line is one of the cache's.
_TILE, _WARPS = 128, 8


@triton.jit
def _square(M: tl.constexpr, N: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """A tile's rows, its columns, and which of its elements exist."""
    # Last rows first: those are what the kernel before has left in the cache.
    rows = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    return rows.to(tl.int64), columns.to(tl.int64), (rows < M)[:, None] & (columns < N)[None, :]


@triton.jit
def _store_both_ways(
    x: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, columns, exists = _square(M, N, TILE)
    home = by_rows + rows[:, None] * N + columns[None, :]
    tl.store(home, x.to(by_rows.dtype.element_ty), exists)
    # Read back from the cache. Given `x` twice, Triton computes it twice, in three times the registers.
    tl.debug_barrier()
    tl.store(by_columns + columns[None, :] * M + rows[:, None], tl.load(home, exists), exists)


def _grid(x: Tensor) -> tuple[int, int]:
    return triton.cdiv(x.shape[1], _TILE), triton.cdiv(x.shape[0], _TILE)


@triton.jit
def _round_to_fp8(
    source: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    unit: tl.tensor,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, columns, exists = _square(M, N, TILE)
    x = tl.load(source + rows[:, None] * N + columns[None, :], exists).to(tl.float32)
    _store_both_ways(x * (1 / tl.load(unit)), by_rows, by_columns, M, N, TILE)


def to_fp8(x: Tensor) -> Fp8:
    rounded = Fp8.empty_like(x, fp8.VALUES, fp8.unit_for(x))
    _round_to_fp8[_grid(x)](x, *rounded, *x.shape, _TILE, num_warps=_WARPS)
    return rounded


@triton.jit
def _row_losses(
    logits: tl.tensor,
    targets: tl.tensor,
    losses: tl.tensor,
    log2_sums: tl.tensor,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    target = tl.load(targets + row).to(tl.int32)
    loss, log2_sum = row_loss(logits + row.to(tl.int64) * VOCAB, target, VOCAB, BLOCK)
    tl.store(losses + row, loss)
    tl.store(log2_sums + row, log2_sum)


@triton.jit
def _gradient_in_fp8(
    logits: tl.tensor,
    targets: tl.tensor,
    log2_sums: tl.tensor,
    by_rows: tl.tensor,
    by_columns: tl.tensor,
    SCALE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    rows, ids, exists = _square(M, N, TILE)
    log2_sum = tl.load(log2_sums + rows, rows < M)
    target = tl.load(targets + rows, rows < M).to(tl.int32)
    x = tl.load(logits + rows[:, None] * N + ids[None, :], exists).to(tl.float32)
    p = tl.exp2(x * LOG2_E - log2_sum[:, None])
    is_target = ids.to(tl.int32)[None, :] == target[:, None]
    _store_both_ways(tl.where(is_target, p - 1, p) * SCALE, by_rows, by_columns, M, N, TILE)


def cross_entropy_to_fp8(logits: Tensor, targets: Tensor) -> tuple[Tensor, Fp8]:
    """In two passes, as the sum needs whole rows and the transpose needs squares."""
    rows, vocab_size = logits.shape
    losses, log2_sums = (logits.new_empty(rows, dtype=torch.float32) for _ in range(2))
    _row_losses[(rows,)](logits, targets, losses, log2_sums, vocab_size, ROW_BLOCK, num_warps=ROW_WARPS)
    d = Fp8.empty_like(logits, fp8.GRADIENTS, fp8.gradient_unit(logits))
    _gradient_in_fp8[_grid(logits)](
        logits, targets, log2_sums, d.rows, d.columns, fp8.GRADIENT_SCALE, rows, vocab_size, _TILE,
        num_warps=_WARPS,
    )  # fmt: skip
    return losses, d
