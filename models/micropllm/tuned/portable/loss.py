"""Cross-entropy, which leaves its gradient in place of the logits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

LOG2_E = tl.constexpr(math.log2(math.e))
ROW_BLOCK, ROW_WARPS = 8192, 16


@triton.jit
def row_loss(logits: tl.tensor, target: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tuple:
    """The loss, and log2 of softmax's sum. An ignored row's is infinite, which makes its gradient zero."""
    counted = (target >= 0) & (target < VOCAB)
    wanted = tl.load(logits + target, counted, other=0).to(tl.float32)
    top, total = -float("inf"), 0.0
    for start in tl.static_range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        x = tl.load(logits + ids, ids < VOCAB, other=-float("inf")).to(tl.float32)
        new_top = tl.maximum(top, tl.max(x) * LOG2_E)
        total = total * tl.exp2(top - new_top) + tl.sum(tl.exp2(x * LOG2_E - new_top))
        top = new_top
    log2_sum = top + tl.log2(total)
    return tl.where(counted, log2_sum / LOG2_E - wanted, 0.0), tl.where(counted, log2_sum, float("inf"))


@triton.jit
def _cross_entropy(
    logits: tl.tensor, targets: tl.tensor, losses: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * VOCAB
    target = tl.load(targets + row).to(tl.int32)
    loss, log2_sum = row_loss(logits, target, VOCAB, BLOCK)
    tl.store(losses + row, loss)
    tl.debug_barrier()  # the target's logit is read before any thread overwrites it
    for start in tl.static_range(0, VOCAB, BLOCK):
        ids = start + tl.arange(0, BLOCK)
        p = tl.exp2(tl.load(logits + ids, ids < VOCAB).to(tl.float32) * LOG2_E - log2_sum)
        tl.store(logits + ids, tl.where(ids == target, p - 1, p), ids < VOCAB)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    rows, vocab_size = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    _cross_entropy[(rows,)](logits, targets, losses, vocab_size, ROW_BLOCK, num_warps=ROW_WARPS)
    return losses
