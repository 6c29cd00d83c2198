"""Training-mode batch norm with its activation, on channels-last maps seen as [pixels, channels].

Each direction is a pass that sums, a tiny kernel that finishes the sums, and a pass that writes. Only the
input is kept for the backward pass. Sums are added in a fixed order, so results repeat exactly.
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from models.detector.kernels.early import starts_early, wait_for_turn

TILE = 4096
WARPS = 8
PARTS = 512
"""At most this many programs share a summing pass."""


@triton.jit
def _channels(BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's channels, and how many there are in all."""
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.num_programs(0) * BLOCK


@triton.jit
def _rows(tile: tl.tensor, pixels: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    rows = tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return rows, rows < pixels


@triton.jit
def _total(partial: tl.tensor, index: tl.tensor, parts: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, PARTS)
    return tl.sum(tl.load(partial + index * parts + part, part < parts, 0.0))


@starts_early
@triton.jit(do_not_specialize=["pixels"])
def _sum_moments(
    x: tl.tensor, partial: tl.tensor, pixels: tl.tensor, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    part, parts = tl.program_id(1), tl.num_programs(1)
    # Measured from the first pixel, so that a large mean does not cancel the variance away.
    origin = tl.load(x + channel).to(tl.float32)
    first = tl.zeros((ROWS, BLOCK), tl.float32)
    second = tl.zeros((ROWS, BLOCK), tl.float32)
    # From the end, which the convolution wrote last and the cache still holds.
    tile = tl.cdiv(pixels, ROWS) - 1 - part
    while tile >= 0:
        rows, inside = _rows(tile, pixels, ROWS)
        value = tl.where(inside, tl.load(x + rows * channels + channel, inside).to(tl.float32) - origin, 0.0)
        first += value
        second += value * value
        tile -= parts
    tl.store(partial + channel * parts + part, tl.sum(first, 0))
    tl.store(partial + (channels + channel) * parts + part, tl.sum(second, 0))


@starts_early
@triton.jit(do_not_specialize=["pixels", "parts"])
def _finish_moments(
    x: tl.tensor, partial: tl.tensor, moments: tl.tensor, means: tl.tensor, variances: tl.tensor,
    batches: tl.tensor, pixels: tl.tensor, parts: tl.tensor, momentum: tl.tensor, eps: tl.tensor,
    PARTS: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = tl.program_id(0), tl.num_programs(0)
    offset = _total(partial, channel, parts, PARTS) / pixels
    variance = tl.maximum(_total(partial, channels + channel, parts, PARTS) / pixels - offset * offset, 0.0)
    mean = tl.load(x + channel).to(tl.float32) + offset
    tl.store(moments + channel, mean)
    tl.store(moments + channels + channel, tl.rsqrt(variance + eps))
    unbiased = variance * pixels / (pixels - 1)
    tl.store(means + channel, (1 - momentum) * tl.load(means + channel) + momentum * mean)
    tl.store(variances + channel, (1 - momentum) * tl.load(variances + channel) + momentum * unbiased)
    if channel == 0:
        tl.store(batches, tl.load(batches) + 1)


@triton.jit
def _per_channel(
    moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, channel: tl.tensor, channels: tl.tensor
) -> tuple[tl.tensor, ...]:
    mean, inverse_deviation = tl.load(moments + channel), tl.load(moments + channels + channel)
    return mean, inverse_deviation, tl.load(weight + channel), tl.load(bias + channel)


@starts_early
@triton.jit(do_not_specialize=["pixels"])
def _activate(
    x: tl.tensor, y: tl.tensor, moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, gain: tl.tensor,
    shift: tl.tensor, pixels: tl.tensor, KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    mean, inverse_deviation, gamma, beta = _per_channel(moments, weight, bias, channel, channels)
    tile = tl.program_id(1)
    while tile < tl.cdiv(pixels, ROWS):
        rows, inside = _rows(tile, pixels, ROWS)
        value = tl.load(x + rows * channels + channel, inside).to(tl.float32)
        z = (value - mean) * inverse_deviation * gamma + beta
        if KIND == "silu":
            z *= tl.sigmoid(z)
        elif KIND == "scaled_relu":
            z = tl.where(z < 0, 0.0, z) * tl.load(gain) + tl.load(shift)  # unlike `maximum`, keeps a NaN
        tl.store(y + rows * channels + channel, z, inside)
        tile += tl.num_programs(1)


@triton.jit
def _before_activation(dy: tl.tensor, z: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The gradient at the norm's output, but for the gain, which is applied to whole channels."""
    if KIND == "silu":
        sigmoid = tl.sigmoid(z)
        dy *= sigmoid * (1 + z * (1 - sigmoid))
    elif KIND == "scaled_relu":
        dy = tl.where(z > 0, dy, 0.0)
    return dy


@starts_early
@triton.jit(do_not_specialize=["pixels", "eighths"])
def _sum_gradients(
    x: tl.tensor, dy: tl.tensor, partial: tl.tensor, moments: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    pixels: tl.tensor, eighths: tl.tensor, KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    part, parts = tl.program_id(1), tl.num_programs(1)
    mean, inverse_deviation, gamma, beta = _per_channel(moments, weight, bias, channel, channels)
    plain = tl.zeros((ROWS, BLOCK), tl.float32)
    weighted = tl.zeros((ROWS, BLOCK), tl.float32)
    incoming = tl.zeros((ROWS, BLOCK), tl.float32)
    tile = tl.cdiv(pixels, ROWS) - 1 - part
    while tile >= 0:
        rows, inside = _rows(tile, pixels, ROWS)
        value = tl.load(x + rows * channels + channel, inside, 0.0).to(tl.float32)
        after = tl.load(dy + rows * eighths * 8 + channel, inside, 0.0).to(tl.float32)
        normal = (value - mean) * inverse_deviation
        before = _before_activation(after, normal * gamma + beta, KIND)
        plain += before
        weighted += before * normal
        incoming += after
        tile -= parts
    tl.store(partial + channel * parts + part, tl.sum(plain, 0))
    tl.store(partial + (channels + channel) * parts + part, tl.sum(weighted, 0))
    if KIND == "scaled_relu":
        tl.store(partial + (2 * channels + channel) * parts + part, tl.sum(incoming, 0))


@starts_early
@triton.jit(do_not_specialize=["parts"])
def _finish_gradients(
    partial: tl.tensor, sums: tl.tensor, weight: tl.tensor, bias: tl.tensor, gain: tl.tensor,
    parts: tl.tensor, SCALED: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` gets the bias's and the weight's gradients, then each channel's part of shift's and gain's."""
    wait_for_turn()
    channel, channels = tl.program_id(0), tl.num_programs(0)
    plain = _total(partial, channel, parts, PARTS)
    weighted = _total(partial, channels + channel, parts, PARTS)
    if SCALED:
        tl.store(sums + 2 * channels + channel, _total(partial, 2 * channels + channel, parts, PARTS))
        tl.store(
            sums + 3 * channels + channel,
            weighted * tl.load(weight + channel) + plain * tl.load(bias + channel),
        )
        plain *= tl.load(gain)
        weighted *= tl.load(gain)
    tl.store(sums + channel, plain)
    tl.store(sums + channels + channel, weighted)


@triton.jit
def _sum_channels(values: tl.tensor, total: tl.tensor, channels: tl.tensor) -> None:
    BLOCK: tl.constexpr = 1024
    sums, start = tl.zeros((BLOCK,), tl.float32), 0
    while start < channels:
        channel = start + tl.arange(0, BLOCK)
        sums += tl.load(values + channel, channel < channels, 0.0)
        start += BLOCK
    tl.store(total, tl.sum(sums))


@starts_early
@triton.jit(do_not_specialize=["pixels", "eighths"])
def _input_gradient(
    x: tl.tensor, dy: tl.tensor, dx: tl.tensor, sums: tl.tensor, moments: tl.tensor, weight: tl.tensor,
    bias: tl.tensor, gain: tl.tensor, d_scalars: tl.tensor, pixels: tl.tensor, eighths: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    # Here, as a launch of its own would take longer than the sums.
    if KIND == "scaled_relu" and tl.program_id(0) + tl.program_id(1) == 0:
        _sum_channels(sums + 2 * channels, d_scalars, channels)
        _sum_channels(sums + 3 * channels, d_scalars + 1, channels)
    mean, inverse_deviation, gamma, beta = _per_channel(moments, weight, bias, channel, channels)
    plain, weighted = tl.load(sums + channel) / pixels, tl.load(sums + channels + channel) / pixels
    tile = tl.program_id(1)
    while tile < tl.cdiv(pixels, ROWS):
        rows, inside = _rows(tile, pixels, ROWS)
        value = tl.load(x + rows * channels + channel, inside).to(tl.float32)
        after = tl.load(dy + rows * eighths * 8 + channel, inside).to(tl.float32)
        normal = (value - mean) * inverse_deviation
        before = _before_activation(after, normal * gamma + beta, KIND)
        if KIND == "scaled_relu":
            before *= tl.load(gain)
        result = (before - plain - normal * weighted) * (gamma * inverse_deviation)
        tl.store(dx + rows * channels + channel, result, inside)
        tile += tl.num_programs(1)


def _tiling(x: Tensor) -> tuple[int, tuple[int, int], dict[str, int]]:
    """The number of pixels, the grid of a pass over them, and the tile's shape."""
    channels = x.shape[1]
    pixels, block = x.numel() // channels, math.gcd(channels, 64)
    parts = min(triton.cdiv(pixels, TILE // block), max(1, PARTS * block // channels))
    return pixels, (channels // block, parts), {"ROWS": TILE // block, "BLOCK": block, "num_warps": WARPS}


def pixel_rows(gradient: Tensor) -> Tensor:
    """As [pixels, channels]. A slice of a wider map, which is what `cat` hands back, is not copied."""
    rows = gradient.permute(0, 2, 3, 1).reshape(-1, gradient.shape[1])
    return rows if rows.stride(1) == 1 and rows.stride(0) % 8 == 0 else rows.contiguous()


class _NormAndActivate(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        gain: Tensor | None,
        shift: Tensor | None,
        norm: nn.BatchNorm2d,
        kind: str,
    ) -> Tensor:
        channels = x.shape[1]
        pixels, grid, tile = _tiling(x)
        partial, moments = weight.new_empty(2, channels, grid[1]), weight.new_empty(2, channels)
        y = torch.empty_like(x)
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
        _sum_moments[grid](x, partial, pixels, **tile)
        _finish_moments[(channels,)](
            x, partial, moments, *running, pixels, grid[1], norm.momentum, norm.eps, PARTS
        )
        _activate[grid](x, y, moments, weight, bias, gain, shift, pixels, kind, **tile)
        ctx.save_for_backward(x, moments, weight, bias, gain)
        ctx.kind = kind
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, weight, bias, gain = ctx.saved_tensors
        channels = x.shape[1]
        pixels, grid, tile = _tiling(x)
        dy, dx = pixel_rows(gradient), torch.empty_like(x)
        # The rows' stride is passed in eighths, which tells the compiler that it may load 16 bytes at once.
        shape = pixels, dy.stride(0) // 8, ctx.kind
        partial, sums = weight.new_empty(3, channels, grid[1]), weight.new_empty(4, channels)
        _sum_gradients[grid](x, dy, partial, moments, weight, bias, *shape, **tile)
        _finish_gradients[(channels,)](partial, sums, weight, bias, gain, grid[1], gain is not None, PARTS)
        d_scalars = weight.new_empty(2, 1)
        _input_gradient[grid](x, dy, dx, sums, moments, weight, bias, gain, d_scalars, *shape, **tile)
        d_shift, d_gain = (None, None) if gain is None else d_scalars
        return dx, sums[1], sums[0], d_gain, d_shift, None, None


def norm_and_activate(
    x: Tensor, norm: nn.BatchNorm2d, kind: str, gain: Tensor | None, shift: Tensor | None
) -> Tensor:
    """What `ConvNorm.normalise` does. `x` is channels-last, with a multiple of 8 channels."""
    return _NormAndActivate.apply(x, norm.weight, norm.bias, gain, shift, norm, kind)
