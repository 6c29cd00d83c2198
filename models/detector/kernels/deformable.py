"""Deformable attention in one kernel each way: softmax, places, bilinear samples and their weighted sum.

`grid_sample` wants the maps transposed and in float32, and writes every sample out. Here a row, which is
one head of one query, reads its channels where the encoder left them and keeps the samples in registers.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.detector.kernels.sums import add_into
from models.detector.memory import Memory

ROWS = 8
_SIZES = ["count", "queries", "height", "width"]


@triton.jit
def _tile(
    count: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """A program's rows and channels, which rows exist, and which channels."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    # Four at a time is what an atomic add takes; with wider loads, threads would have to trade values.
    channel = tl.max_contiguous(tl.arange(0, BLOCK), 4)[None, :]
    return row, channel, row < count, channel < SIZE


@triton.jit
def _softmax_terms(plan: tl.tensor, live: tl.tensor, POINTS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A row's highest logit, and the factor that makes its powers add up to 1."""
    highest = tl.full(plan.shape, float("-inf"), tl.float32)
    for point in tl.static_range(POINTS):
        highest = tl.maximum(highest, tl.load(plan + 3 * point + 2, live, 0.0).to(tl.float32))
    total = tl.zeros(plan.shape, tl.float32)
    for point in tl.static_range(POINTS):
        total += tl.exp(tl.load(plan + 3 * point + 2, live, 0.0).to(tl.float32) - highest)
    return highest, 1 / total


@triton.jit
def _level(
    point: tl.tensor, height: tl.tensor, width: tl.tensor, FINE: tl.constexpr, MIDDLE: tl.constexpr,
    POINTS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """The map that a point reads: its first pixel, its size, and how far an offset of 1 reaches, in boxes."""
    level = tl.where(point < FINE, 0, tl.where(point < FINE + MIDDLE, 1, 2))
    start = tl.where(level > 0, height * width, 0) + tl.where(level > 1, height * width // 4, 0)
    sharing = tl.where(level == 0, FINE, tl.where(level == 1, MIDDLE, POINTS - FINE - MIDDLE))
    return start, height >> level, width >> level, 0.5 / sharing


@triton.jit
def _place(
    offset: tl.tensor, box: tl.tensor, live: tl.tensor, reach: tl.tensor, extent: tl.tensor
) -> tuple[tl.tensor, ...]:
    """On one axis: the pixel before the place, the share of the one after, and pixels per unit of offset."""
    step = tl.load(box + 2, live, 0.0) * reach
    place = (tl.load(box, live, 0.0) + tl.load(offset, live, 0.0).to(tl.float32) * step) * extent - 0.5
    before = tl.floor(place)
    return tl.minimum(tl.maximum(before, -2.0), extent).to(tl.int32), place - before, step * extent


@triton.jit
def _first_token(
    row: tl.tensor, queries: tl.tensor, height: tl.tensor, width: tl.tensor, HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Of the row's image and head. The three maps have 1 + 1/4 + 1/16 of the finest one's pixels."""
    pixel = (row // HEADS // queries).to(tl.int64) * (height * width // 16 * 21)
    return (pixel * HEADS + row % HEADS) * SIZE


@triton.jit(do_not_specialize=_SIZES)
def _sample(
    tokens: tl.tensor, plan: tl.tensor, boxes: tl.tensor, mixed: tl.tensor, count: tl.tensor,
    queries: tl.tensor, height: tl.tensor, width: tl.tensor, FINE: tl.constexpr, MIDDLE: tl.constexpr,
    POINTS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live, real = _tile(count, SIZE, BLOCK, ROWS)
    first = _first_token(row, queries, height, width, HEADS, SIZE) + channel
    entries, box = row * POINTS * 3, boxes + row // HEADS * 4
    highest, factor = _softmax_terms(plan + entries, live, POINTS)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for point in range(POINTS):
        entry = entries + 3 * point
        start, rows, columns, reach = _level(point, height, width, FINE, MIDDLE, POINTS)
        left, right_share, _ = _place(plan + entry, box, live, reach, columns)
        top, bottom_share, _ = _place(plan + entry + 1, box + 1, live, reach, rows)
        weight = tl.exp(tl.load(plan + entry + 2, live, 0.0).to(tl.float32) - highest) * factor
        for corner in tl.static_range(4):
            x, y = left + corner % 2, top + corner // 2
            x_share = right_share if corner % 2 else 1 - right_share
            y_share = bottom_share if corner // 2 else 1 - bottom_share
            inside = live & real & (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
            where = first + (start + y * columns + x) * (HEADS * SIZE)
            total += tl.load(tokens + where, inside, 0.0).to(tl.float32) * (weight * x_share * y_share)
    tl.store(mixed + row * SIZE + channel, total, live & real)


@triton.jit(do_not_specialize=_SIZES)
def _sample_backward(
    tokens: tl.tensor, plan: tl.tensor, boxes: tl.tensor, mixed: tl.tensor, d_mixed: tl.tensor,
    d_tokens: tl.tensor, d_plan: tl.tensor, count: tl.tensor, queries: tl.tensor, height: tl.tensor,
    width: tl.tensor, FINE: tl.constexpr, MIDDLE: tl.constexpr, POINTS: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row, channel, live, real = _tile(count, SIZE, BLOCK, ROWS)
    first = _first_token(row, queries, height, width, HEADS, SIZE) + channel
    entries, box = row * POINTS * 3, boxes + row // HEADS * 4
    highest, factor = _softmax_terms(plan + entries, live, POINTS)
    incoming = tl.load(d_mixed + row * SIZE + channel, live & real, 0.0)
    result = tl.load(mixed + row * SIZE + channel, live & real, 0.0)
    for point in range(POINTS):
        entry = entries + 3 * point
        start, rows, columns, reach = _level(point, height, width, FINE, MIDDLE, POINTS)
        left, right_share, x_rate = _place(plan + entry, box, live, reach, columns)
        top, bottom_share, y_rate = _place(plan + entry + 1, box + 1, live, reach, rows)
        pull = incoming * (tl.exp(tl.load(plan + entry + 2, live, 0.0).to(tl.float32) - highest) * factor)
        sample = tl.zeros((ROWS, BLOCK), tl.float32)
        x_slope = tl.zeros((ROWS, BLOCK), tl.float32)
        y_slope = tl.zeros((ROWS, BLOCK), tl.float32)
        # All four are read before any is added to, or each read would wait for the one before.
        for adding in tl.static_range(2):
            for corner in tl.static_range(4):
                x, y = left + corner % 2, top + corner // 2
                x_share = right_share if corner % 2 else 1 - right_share
                y_share = bottom_share if corner // 2 else 1 - bottom_share
                inside = live & real & (x >= 0) & (x < columns) & (y >= 0) & (y < rows)
                where = first + (start + y * columns + x) * (HEADS * SIZE)
                if adding:
                    tl.atomic_add(d_tokens + where, pull * (x_share * y_share), inside, sem="relaxed")
                else:
                    value = tl.load(tokens + where, inside, 0.0).to(tl.float32)
                    sample += value * (x_share * y_share)
                    x_slope += value * (y_share if corner % 2 else -y_share)
                    y_slope += value * (x_share if corner // 2 else -x_share)
        tl.store(d_plan + entry, tl.sum(pull * x_slope, 1, keep_dims=True) * x_rate, live)
        tl.store(d_plan + entry + 1, tl.sum(pull * y_slope, 1, keep_dims=True) * y_rate, live)
        tl.store(d_plan + entry + 2, tl.sum(pull * (sample - result), 1, keep_dims=True), live)


def _launch(kernel: Any, layout: tuple[int, ...], tokens: Tensor, plan: Tensor, *tensors: Tensor) -> None:
    """`layout` is the finest map's height and width, then the points on the finest and the middle map."""
    batch, queries, heads, points, _ = plan.shape
    count, size = batch * queries * heads, tokens.shape[2] // heads
    shape = points, heads, size, triton.next_power_of_2(size), ROWS
    grid = (triton.cdiv(count, ROWS),)
    kernel[grid](tokens, plan, *tensors, count, queries, *layout, *shape, num_warps=1)


def _link(tokens: Tensor) -> Tensor:
    """It takes no memory and is never read. Its gradient is the tokens', in float32."""
    return tokens.new_empty((), dtype=torch.float32).expand_as(tokens)


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, link: Tensor, tokens: Tensor, plan: Tensor, boxes: Tensor, layout: tuple[int, ...]
    ) -> tuple[Tensor, Tensor]:
        mixed = boxes.new_empty(*plan.shape[:2], tokens.shape[2])
        _launch(_sample, layout, tokens, plan, boxes, mixed)
        ctx.save_for_backward(tokens, plan, boxes, mixed)
        ctx.layout = layout
        ctx.set_materialize_grads(False)
        return mixed, _link(tokens)

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor | None, d_tokens: Tensor | None) -> tuple[Tensor | None, ...]:
        """`d_tokens` is what the later layers found, to which this one adds in place."""
        if d_mixed is None:
            return d_tokens, None, None, None, None
        tokens, plan, boxes, mixed = ctx.saved_tensors
        if d_tokens is None:
            d_tokens = torch.zeros_like(tokens, dtype=torch.float32)
        d_plan = torch.empty_like(plan)
        gradients = d_mixed.contiguous(), d_tokens, d_plan
        _launch(_sample_backward, ctx.layout, tokens, plan, boxes, mixed, *gradients)
        return d_tokens, None, d_plan, None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *maps: Tensor) -> tuple[Tensor, Tensor]:
        ctx.sizes = [x.shape[1] for x in maps]
        tokens = torch.cat(maps, 1)
        return tokens, _link(tokens)

    @staticmethod
    def backward(ctx: Any, d_tokens: Tensor, d_link: Tensor) -> tuple[Tensor, ...]:
        gradients = []
        for direct, sampled in zip(d_tokens.split(ctx.sizes, 1), d_link.split(ctx.sizes, 1), strict=True):
            gradients.append(direct.new_empty(direct.shape))
            add_into(gradients[-1].flatten(1), direct.flatten(1), sampled.flatten(1))
        return tuple(gradients)


def linked_memory(maps: Sequence[Tensor], rows: int, columns: int) -> Memory:
    """Of maps that are [batch, pixels, width]. Its gradient is cleared and rounded once for all layers."""
    tokens, link = _Join.apply(*maps)
    return Memory(tokens, rows, columns, [link])


def fused_sample(memory: Memory, plan: Tensor, boxes: Tensor, points: tuple[int, int, int]) -> Tensor:
    """What `deformable.sample` does, for float32 `boxes`."""
    layout = memory.rows, memory.columns, *points[:2]
    links = memory.links or [memory.tokens]
    tokens = memory.tokens.detach().contiguous()
    mixed, link = _Sample.apply(links[-1], tokens, plan.contiguous(), boxes.contiguous(), layout)
    links.append(link)
    return mixed
