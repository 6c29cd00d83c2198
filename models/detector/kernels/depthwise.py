"""The input's gradient in a depthwise 3 x 3 convolution of stride 2. cuDNN's takes four times as long."""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.grad import conv2d_weight

from models.detector.kernels.early import starts_early, wait_for_turn

TILE = 2048


@starts_early
@triton.jit(do_not_specialize=["pixels", "height", "width"])
def _spread(
    dy: tl.tensor, taps: tl.tensor, dx: tl.tensor, pixels: tl.tensor, height: tl.tensor, width: tl.tensor,
    CHANNELS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """For each pixel of `dy`, writes the 2 x 2 pixels of `dx` that start under its window's centre."""
    wait_for_turn()
    pixel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row, column, inside = pixel // width % height, pixel % width, pixel < pixels
    source = dy + pixel.to(tl.int64) * CHANNELS + channel
    target = dx + (4 * pixel.to(tl.int64) - 2 * column) * CHANNELS + channel
    for y in tl.static_range(2):
        for x in tl.static_range(2):
            total = tl.zeros((ROWS, BLOCK), tl.float32)
            # A pixel at an odd place is also in the next window, at that one's first tap.
            for down in tl.static_range(y + 1):
                for right in tl.static_range(x + 1):
                    exists = inside & (row + down < height) & (column + right < width)
                    incoming = tl.load(source + (down * width + right) * CHANNELS, exists, 0.0)
                    tap = tl.load(taps + (3 * (1 + y - 2 * down) + 1 + x - 2 * right) * CHANNELS + channel)
                    total += incoming.to(tl.float32) * tap.to(tl.float32)
            tl.store(target + (2 * width * y + x) * CHANNELS, total, inside)


class _Shrink(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.conv2d(x, weight, stride=2, padding=1, groups=len(weight))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        dy, dx = dy.to(x.dtype).contiguous(memory_format=torch.channels_last), torch.empty_like(x)
        images, channels, height, width = dy.shape
        pixels, block = images * height * width, math.gcd(channels, 64)
        taps = weight.flatten(1).T.contiguous()
        grid = triton.cdiv(pixels, TILE // block), channels // block
        _spread[grid](dy, taps, dx, pixels, height, width, channels, TILE // block, block)
        if not ctx.needs_input_grad[1]:
            return dx, None
        return dx, conv2d_weight(x, weight.shape, dy, stride=2, padding=1, groups=channels)


def fused_shrink(x: Tensor, weight: Tensor) -> Tensor:
    """For a channels-last `x` whose sides are even."""
    return _Shrink.apply(x, weight.to(x.dtype))
