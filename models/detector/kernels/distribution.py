"""Softmax over an edge's bins, its expectation and its highest probabilities, in one pass."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS = 4


@triton.jit
def _probabilities(
    logits: tl.tensor, offsets: tl.tensor, count: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    bins = tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * BINS + bins, (row < count) & (bins < BINS), 0.0)
    values = tl.where(bins < BINS, values, float("-inf"))
    powers = tl.exp(values - tl.max(values, 1, keep_dims=True))
    return row, bins, powers / tl.sum(powers, 1, keep_dims=True), tl.load(offsets + bins, bins < BINS, 0.0)


@triton.jit
def _take_peak(left: tl.tensor, bins: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The highest probability left, and where it is: the first place, if it is in several."""
    peak = tl.max(left, 1, keep_dims=True)
    return peak, bins == tl.min(tl.where(left == peak, bins, BLOCK), 1, keep_dims=True)


@triton.jit(do_not_specialize=["count"])
def _summarise(
    logits: tl.tensor, offsets: tl.tensor, moves: tl.tensor, peaks: tl.tensor, count: tl.tensor,
    PEAKS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, bins, left, offset = _probabilities(logits, offsets, count, BINS, BLOCK, ROWS)
    tl.store(moves + row, tl.sum(left * offset, 1, keep_dims=True), row < count)
    total = tl.zeros((ROWS, 1), tl.float32)
    for rank in tl.static_range(PEAKS):
        peak, taken = _take_peak(left, bins, BLOCK)
        tl.store(peaks + row * (PEAKS + 1) + rank, peak, row < count)
        total += peak
        left = tl.where(taken, -1.0, left)
    tl.store(peaks + row * (PEAKS + 1) + PEAKS, total / PEAKS, row < count)


@triton.jit(do_not_specialize=["count"])
def _summarise_backward(
    logits: tl.tensor, offsets: tl.tensor, d_moves: tl.tensor, d_peaks: tl.tensor, d_logits: tl.tensor,
    count: tl.tensor, PEAKS: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, bins, p, offset = _probabilities(logits, offsets, count, BINS, BLOCK, ROWS)
    d_p = tl.load(d_moves + row, row < count, 0.0) * offset
    d_mean = tl.load(d_peaks + row * (PEAKS + 1) + PEAKS, row < count, 0.0) / PEAKS
    left = p
    for rank in tl.static_range(PEAKS):
        _, taken = _take_peak(left, bins, BLOCK)
        d_p += tl.where(taken, tl.load(d_peaks + row * (PEAKS + 1) + rank, row < count, 0.0) + d_mean, 0.0)
        left = tl.where(taken, -1.0, left)
    result = p * (d_p - tl.sum(p * d_p, 1, keep_dims=True))
    tl.store(d_logits + row * BINS + bins, result, (row < count) & (bins < BINS))


def _launch(kernel: Any, peaks: int, edges: Tensor, *tensors: Tensor) -> None:
    bins = edges.shape[-1]
    count = edges.numel() // bins
    kernel[(triton.cdiv(count, ROWS),)](
        edges, *tensors, count, peaks, bins, triton.next_power_of_2(bins), ROWS, num_warps=1
    )


class _Summarise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, edges: Tensor, offsets: Tensor, count: int) -> tuple[Tensor, Tensor]:
        moves, peaks = edges.new_empty(edges.shape[:-1]), edges.new_empty(*edges.shape[:-1], count + 1)
        _launch(_summarise, count, edges, offsets, moves, peaks)
        ctx.save_for_backward(edges, offsets)
        return moves, peaks

    @staticmethod
    def backward(ctx: Any, d_moves: Tensor, d_peaks: Tensor) -> tuple[Tensor, None, None]:
        edges, offsets = ctx.saved_tensors
        d_edges = torch.empty_like(edges)
        gradients = d_moves.contiguous(), d_peaks.contiguous(), d_edges
        _launch(_summarise_backward, d_peaks.shape[-1] - 1, edges, offsets, *gradients)
        return d_edges, None, None


def fused_summarise(edges: Tensor, offsets: Tensor, peaks: int) -> tuple[Tensor, Tensor]:
    """What `decoder.summarise` does, for float32 `edges`."""
    return _Summarise.apply(edges.contiguous(), offsets, peaks)
