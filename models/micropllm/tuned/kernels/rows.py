"""Kernels that take one token's row at a time: RMSNorm and the loss."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.model import NORM_EPS
from models.micropllm.tuned.kernels.common import LOG2_E

T = dict(norm=(2,), normb=(2,), ce=(8192, 16))


@triton.jit
def _row(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's row, its elements' offsets and which of those exist.

    Rows are taken last first: those are what the kernel before has left in the cache.
    """
    row = tl.num_programs(0) - 1 - tl.program_id(0)
    return row, row.to(tl.int64) * WIDTH + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < WIDTH


@triton.jit
def _normalise(
    stream: tl.tensor, normed: tl.tensor, factors: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, at, exists = _row(WIDTH, BLOCK)
    x = tl.load(stream + at, exists, other=0)
    factor = tl.rsqrt(tl.sum(x * x) / WIDTH + EPS)
    tl.store(normed + at, x * factor, exists)
    tl.store(factors + row, factor)


def normalise(stream: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    rows, width = stream.shape
    normed, factor = torch.empty_like(stream, dtype=dtype), stream.new_empty(rows)
    _normalise[(rows,)](stream, normed, factor, NORM_EPS, width, triton.next_power_of_2(width), num_warps=T["norm"][0])
    return normed, factor


@triton.jit
def _normalise_backward(
    d_normed: tl.tensor,
    normed: tl.tensor,
    factors: tl.tensor,
    d_stream: tl.tensor,
    d_low: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, at, exists = _row(WIDTH, BLOCK)
    d = tl.load(d_normed + at, exists, other=0).to(tl.float32)
    x = tl.load(normed + at, exists, other=0).to(tl.float32)
    total = tl.load(d_stream + at, exists)
    total += tl.load(factors + row) * (d - x * (tl.sum(d * x) / WIDTH))
    tl.store(d_stream + at, total, exists)
    tl.store(d_low + at, total, exists)


def normalise_backward(d_normed: Tensor, normed: Tensor, factor: Tensor, d_stream: Tensor) -> Tensor:
    rows, width = normed.shape
    d_low = torch.empty_like(normed)
    block = triton.next_power_of_2(width)
    _normalise_backward[(rows,)](d_normed, normed, factor, d_stream, d_low, width, block, num_warps=T["normb"][0])
    return d_low


@triton.jit
def _cross_entropy(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    target = tl.load(targets + row).to(tl.int32)
    wanted = tl.load(logits + target).to(tl.float32)
    top, total = -float("inf"), 0.0
    for start in tl.static_range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x) * LOG2_E)
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(x * LOG2_E - new_top))
        top = new_top
    log2_sum = top + tl.log2(total)
    tl.store(losses + row, log2_sum / LOG2_E - wanted)
    tl.debug_barrier()  # the target's logit is read before any thread overwrites it
    for start in tl.static_range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        p = tl.exp2(tl.load(logits + ids, ids < VOCAB).to(tl.float32) * LOG2_E - log2_sum)
        tl.store(logits + ids, tl.where(ids == target, p - 1, p), ids < VOCAB)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    _cross_entropy[(rows,)](logits, targets, losses, vocab_size, T["ce"][0], num_warps=T["ce"][1])
    return losses
