"""Copies and sums around `cat` in channels-last, where PyTorch moves a slice one value at a time."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.detector.kernels.batch_norm import pixel_rows
from models.detector.kernels.early import starts_early, wait_for_turn
from models.detector.kernels.sums import add_into

TILE = 2048


@triton.jit
def _tile(pixels: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    pixel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    return pixel, channel, tl.num_programs(1) * BLOCK, pixel < pixels


# Strides and starts are in eighths, which tells the compiler that it may move 16 bytes at once.
@starts_early
@triton.jit(do_not_specialize=["pixels", "whole_eighths", "part_eighths", "start_eighths"])
def _add_part(
    whole: tl.tensor, part: tl.tensor, out: tl.tensor, whole_eighths: tl.tensor, part_eighths: tl.tensor,
    start_eighths: tl.tensor, pixels: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    pixel, channel, channels, inside = _tile(pixels, ROWS, BLOCK)
    pixel, start = pixel.to(tl.int64), start_eighths * 8
    first = tl.load(whole + pixel * whole_eighths * 8 + channel, inside)
    second = tl.load(part + pixel * part_eighths * 8 - start + channel, inside & (channel >= start), 0.0)
    tl.store(out + pixel * channels + channel, first + second, inside)


@starts_early
@triton.jit(do_not_specialize=["pixels", "width"])
def _double_and_join(
    small: tl.tensor, resident: tl.tensor, joined: tl.tensor, width: tl.tensor, pixels: tl.tensor,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    pixel, channel, channels, inside = _tile(pixels, ROWS, BLOCK)
    source = (pixel // (2 * width) * (width // 2) + pixel % width // 2).to(tl.int64)
    pixel = pixel.to(tl.int64)
    here = joined + pixel * 2 * channels + channel
    tl.store(here, tl.load(small + source * channels + channel, inside), inside)
    tl.store(here + channels, tl.load(resident + pixel * channels + channel, inside), inside)


@starts_early
@triton.jit(do_not_specialize=["pixels", "width"])
def _halve(
    d_joined: tl.tensor, d_small: tl.tensor, width: tl.tensor, pixels: tl.tensor, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    pixel, channel, channels, inside = _tile(pixels, ROWS, BLOCK)
    top_left = (pixel // width * 4 * width + pixel % width * 2).to(tl.int64)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for corner in tl.static_range(4):
        source = top_left + corner // 2 * 2 * width + corner % 2
        total += tl.load(d_joined + source * 2 * channels + channel, inside).to(tl.float32)
    tl.store(d_small + pixel.to(tl.int64) * channels + channel, total, inside)


def _launch(kernel: Any, over: Tensor, *arguments: object) -> None:
    channels = over.shape[1]
    pixels, block = over.numel() // channels, math.gcd(channels, 256)
    kernel[(triton.cdiv(pixels, TILE // block), channels // block)](*arguments, pixels, TILE // block, block)


def _new_map(like: Tensor, channels: int, height: int, width: int) -> Tensor:
    return like.new_empty(len(like), height, width, channels).permute(0, 3, 1, 2)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, start: int) -> tuple[Tensor, Tensor]:
        ctx.start = start
        return x.view_as(x), x[:, start:]

    @staticmethod
    def backward(ctx: Any, d_whole: Tensor, d_part: Tensor) -> tuple[Tensor, None]:
        dx, whole, part = _new_map(d_whole, *d_whole.shape[1:]), pixel_rows(d_whole), pixel_rows(d_part)
        _launch(_add_part, dx, whole, part, dx, whole.stride(0) // 8, part.stride(0) // 8, ctx.start // 8)
        return dx, None


class _DoubleAndJoin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, small: Tensor, resident: Tensor) -> Tensor:
        _, channels, height, width = resident.shape
        joined = _new_map(resident, 2 * channels, height, width)
        _launch(_double_and_join, resident, small, resident, joined, width)
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        channels, height, width = (size // 2 for size in gradient.shape[1:])
        d_small = _new_map(gradient, channels, height, width)
        _launch(_halve, d_small, gradient.contiguous(memory_format=torch.channels_last), d_small, width)
        return d_small, gradient[:, channels:]


def _by_pixel(*maps: Tensor) -> list[Tensor]:
    return [x.permute(0, 2, 3, 1) for x in maps]


class _Halves(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        first, second = x.chunk(2, 1)
        copy = _new_map(first, *first.shape[1:])
        add_into(*_by_pixel(copy, first))
        return copy, second

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        _, channels, height, width = gradients[0].shape
        dx = _new_map(gradients[0], 2 * channels, height, width)
        for half, gradient in zip(dx.chunk(2, 1), gradients, strict=True):
            add_into(*_by_pixel(half, gradient))
        return dx


class _Add(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        total = _new_map(first, *first.shape[1:])
        add_into(*_by_pixel(total, first, second))
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, joined: Tensor, *parts: Tensor) -> Tensor:
        ctx.sizes = [part.shape[1] for part in parts]
        for home, part in zip(joined.split(ctx.sizes, 1), parts, strict=True):
            if part.data_ptr() != home.data_ptr():
                # Not `copy_`, after which autograd would take the other parts for changed.
                add_into(*_by_pixel(home, part))
        return joined

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, *gradient.split(ctx.sizes, 1)


class Joining:
    """A `cat` along the channels, which copies only the parts that were not written into their `homes`."""

    def __init__(self, like: Tensor, sizes: Sequence[int]) -> None:
        self._joined = _new_map(like, sum(sizes), *like.shape[2:])
        self.homes = self._joined.split(list(sizes), 1)

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        return _Gather.apply(self._joined, *parts)


def fused_halves(x: Tensor) -> tuple[Tensor, Tensor]:
    """A copy of the first half of the channels, and the second half where it lies."""
    return _Halves.apply(x)


def fused_add(first: Tensor, second: Tensor) -> Tensor:
    return _Add.apply(first, second)


def fused_tap(x: Tensor, start: int) -> tuple[Tensor, Tensor]:
    """`x` and `x[:, start:]`. The channels and `start` are multiples of 8."""
    return _Tap.apply(x, start)


def double_and_join(small: Tensor, resident: Tensor) -> Tensor:
    """`cat([interpolate(small, scale_factor=2), resident], 1)`, for maps with the same channels."""
    return _DoubleAndJoin.apply(small, resident)
