"""The stem's 2 x 2 maximum, written straight beside the other branch: no padded copy, one byte an index."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

PIXELS = 64


@triton.jit
def _tile(
    pixels: tl.tensor, height: tl.tensor, width: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    pixel = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    inside = (pixel < pixels) & (channel < CHANNELS)
    return pixel.to(tl.int64), pixel // width % height, pixel % width, channel, inside


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _pool(
    x: tl.tensor, branch: tl.tensor, joined: tl.tensor, winners: tl.tensor, pixels: tl.tensor,
    height: tl.tensor, width: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    pixel, row, column, channel, inside = _tile(pixels, height, width, CHANNELS, BLOCK, PIXELS)
    here = pixel * CHANNELS + channel
    best = tl.load(x + here, inside).to(tl.float32)
    winner = tl.zeros((PIXELS, BLOCK), tl.int8)
    for corner in tl.static_range(1, 4):
        exists = inside & (row + corner // 2 < height) & (column + corner % 2 < width)
        value = tl.load(x + here + (corner // 2 * width + corner % 2) * CHANNELS, exists, 0.0).to(tl.float32)
        winner = tl.where(value > best, corner, winner).to(tl.int8)
        best = tl.where(value > best, value, best)
    tl.store(winners + here, winner, inside)
    tl.store(joined + pixel * (2 * CHANNELS) + channel, best, inside)
    tl.store(joined + pixel * (2 * CHANNELS) + CHANNELS + channel, tl.load(branch + here, inside), inside)


@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _unpool(
    d_joined: tl.tensor, winners: tl.tensor, dx: tl.tensor, pixels: tl.tensor, height: tl.tensor,
    width: tl.tensor, CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PIXELS: tl.constexpr,
) -> None:  # fmt: skip
    pixel, row, column, channel, inside = _tile(pixels, height, width, CHANNELS, BLOCK, PIXELS)
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    for corner in tl.static_range(4):
        exists = inside & (row >= corner // 2) & (column >= corner % 2)
        window = pixel - (corner // 2 * width + corner % 2)
        won = tl.load(winners + window * CHANNELS + channel, exists, -1) == corner
        total += tl.where(won, tl.load(d_joined + window * (2 * CHANNELS) + channel, exists, 0.0), 0.0)
    tl.store(dx + pixel * CHANNELS + channel, total, inside)


def _launch(kernel: Any, like: Tensor, *tensors: Tensor) -> None:
    batch, channels, height, width = like.shape
    pixels = batch * height * width
    block = triton.next_power_of_2(channels)
    kernel[(triton.cdiv(pixels, PIXELS),)](*tensors, pixels, height, width, channels, block, PIXELS)


class _PoolAndJoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, branch: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        joined = x.new_empty(batch, height, width, 2 * channels).permute(0, 3, 1, 2)
        winners = torch.empty_like(x, dtype=torch.int8)
        _launch(_pool, x, x, branch.contiguous(memory_format=torch.channels_last), joined, winners)
        ctx.save_for_backward(winners)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (winners,) = ctx.saved_tensors
        gradient = gradient.contiguous(memory_format=torch.channels_last)
        dx = torch.empty_like(winners, dtype=gradient.dtype)
        _launch(_unpool, dx, gradient, winners, dx)
        return dx, gradient[:, dx.shape[1] :]


def pool_and_join(x: Tensor, branch: Tensor) -> Tensor:
    """`cat([max_pool2d(pad(x, (0, 1, 0, 1)), 2, 1), branch], 1)` for a channels-last `x`."""
    return _PoolAndJoin.apply(x, branch)
