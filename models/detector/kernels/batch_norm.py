"""Training-mode batch norm with its activation, on channels-last maps seen as [pixels, channels].

Each direction is a pass that sums, a tiny kernel that finishes the sums, and a pass that writes. Only the
input is kept for the backward pass. Sums are added in a fixed order, so results repeat exactly.
A program asks for its next tile before it works on this one, so that the memory is never idle.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from models.detector.kernels.early import starts_early, wait_for_turn

_LOG2_E = tl.constexpr(math.log2(math.e))


class Tiling(NamedTuple):
    """How a pass is shared out. A tile gives each thread `depth` times 16 bytes."""

    programs: int
    warps: int
    depth: int


SUMMING = Tiling(programs=256, warps=4, depth=8)
ACTIVATING = Tiling(programs=256, warps=8, depth=4)
INPUT_GRADIENT = Tiling(programs=256, warps=8, depth=2)


@triton.jit
def _channels(BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's channels, and how many there are in all."""
    return tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.num_programs(0) * BLOCK


@triton.jit
def _places(
    tile: tl.tensor, pixels: tl.tensor, stride: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Where a tile starts, its values' places from there, and which exist. It may lie past either end."""
    channel, _ = _channels(BLOCK)
    first = tile * (DEPTH * ROWS)
    row = tl.arange(0, DEPTH * ROWS)[:, None]
    left = tl.where(tile < 0, 0, pixels - first)
    return first.to(tl.int64) * stride, row * stride + channel, row < left


@triton.jit
def _read(
    x: tl.tensor, tile: tl.tensor, pixels: tl.tensor, stride: tl.tensor, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    start, places, inside = _places(tile, pixels, stride, DEPTH, ROWS, BLOCK)
    return tl.load(x + start + places, inside, 0.0)


@triton.jit
def _fold(tile: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    """Adds the rows that one thread holds, so that a running sum takes few registers."""
    return tl.sum(tl.reshape(tile, (DEPTH, tile.shape[0] // DEPTH, tile.shape[1])), 0)


@triton.jit
def _sigmoid(z: tl.tensor) -> tl.tensor:
    """With `tl.sigmoid`'s division, a pass takes longer to compute than to read."""
    root = tl.rsqrt(1 + tl.exp2(z * -_LOG2_E))
    return root * root


@triton.jit
def _total(partial: tl.tensor, index: tl.tensor, parts: tl.tensor, PARTS: tl.constexpr) -> tl.tensor:
    part = tl.arange(0, PARTS)
    return tl.sum(tl.load(partial + index * parts + part, part < parts, 0.0))


@starts_early
@triton.jit(do_not_specialize=["pixels"])
def _sum_moments(
    x: tl.tensor, partial: tl.tensor, pixels: tl.tensor, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    part, parts = tl.program_id(1), tl.num_programs(1)
    # Measured from the first pixel, so that a large mean does not cancel the variance away.
    origin = tl.load(x + channel).to(tl.float32)
    first = tl.zeros((ROWS, BLOCK), tl.float32)
    second = tl.zeros((ROWS, BLOCK), tl.float32)
    # From the end, which the convolution wrote last and the cache still holds.
    tile = tl.cdiv(pixels, DEPTH * ROWS) - 1 - part
    next_x = _read(x, tile, pixels, channels, DEPTH, ROWS, BLOCK)
    while tile >= 0:
        value = next_x
        next_x = _read(x, tile - parts, pixels, channels, DEPTH, ROWS, BLOCK)
        _, _, inside = _places(tile, pixels, channels, DEPTH, ROWS, BLOCK)
        value = tl.where(inside, value.to(tl.float32) - origin, 0.0)
        first += _fold(value, DEPTH)
        second += _fold(value * value, DEPTH)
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
    """The mean and inverse deviation, and the factor and offset that take a centred value to the output."""
    mean, inverse_deviation = tl.load(moments + channel), tl.load(moments + channels + channel)
    return mean, inverse_deviation, tl.load(weight + channel) * inverse_deviation, tl.load(bias + channel)


@starts_early
@triton.jit(do_not_specialize=["pixels", "eighths"])
def _activate(
    x: tl.tensor, y: tl.tensor, moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, gain: tl.tensor,
    shift: tl.tensor, pixels: tl.tensor, eighths: tl.tensor, KIND: tl.constexpr, DEPTH: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    tile, parts = tl.program_id(1), tl.num_programs(1)
    next_x = _read(x, tile, pixels, channels, DEPTH, ROWS, BLOCK)
    mean, _, factor, offset = _per_channel(moments, weight, bias, channel, channels)
    if KIND == "scaled_relu":
        gain, shift = tl.load(gain), tl.load(shift)
    while tile < tl.cdiv(pixels, DEPTH * ROWS):
        value = next_x
        next_x = _read(x, tile + parts, pixels, channels, DEPTH, ROWS, BLOCK)
        z = (value.to(tl.float32) - mean) * factor + offset
        if KIND == "silu":
            z *= _sigmoid(z)
        elif KIND == "scaled_relu":
            z = tl.where(z < 0, 0.0, z) * gain + shift  # unlike `maximum`, keeps a NaN
        start, places, inside = _places(tile, pixels, eighths * 8, DEPTH, ROWS, BLOCK)
        tl.store(y + start + places, z, inside)
        tile += parts


@triton.jit
def _before_activation(dy: tl.tensor, z: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """The gradient at the norm's output, but for the gain, which is applied to whole channels."""
    if KIND == "silu":
        sigmoid = _sigmoid(z)
        dy *= sigmoid * (1 + z * (1 - sigmoid))
    elif KIND == "scaled_relu":
        dy = tl.where(z > 0, dy, 0.0)
    return dy


@starts_early
@triton.jit(do_not_specialize=["pixels", "eighths"])
def _sum_gradients(
    x: tl.tensor, dy: tl.tensor, partial: tl.tensor, moments: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    pixels: tl.tensor, eighths: tl.tensor, KIND: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    part, parts = tl.program_id(1), tl.num_programs(1)
    tile = tl.cdiv(pixels, DEPTH * ROWS) - 1 - part
    next_x = _read(x, tile, pixels, channels, DEPTH, ROWS, BLOCK)
    next_dy = _read(dy, tile, pixels, eighths * 8, DEPTH, ROWS, BLOCK)
    mean, _, factor, offset = _per_channel(moments, weight, bias, channel, channels)
    plain = tl.zeros((ROWS, BLOCK), tl.float32)
    weighted = tl.zeros((ROWS, BLOCK), tl.float32)
    incoming = tl.zeros((ROWS, BLOCK), tl.float32)
    while tile >= 0:
        value, after = next_x, next_dy
        next_x = _read(x, tile - parts, pixels, channels, DEPTH, ROWS, BLOCK)
        next_dy = _read(dy, tile - parts, pixels, eighths * 8, DEPTH, ROWS, BLOCK)
        centred, after = value.to(tl.float32) - mean, after.to(tl.float32)
        before = _before_activation(after, centred * factor + offset, KIND)
        plain += _fold(before, DEPTH)
        weighted += _fold(before * centred, DEPTH)
        incoming += _fold(after, DEPTH)
        tile -= parts
    tl.store(partial + channel * parts + part, tl.sum(plain, 0))
    tl.store(partial + (channels + channel) * parts + part, tl.sum(weighted, 0))
    if KIND == "scaled_relu":
        tl.store(partial + (2 * channels + channel) * parts + part, tl.sum(incoming, 0))


@starts_early
@triton.jit(do_not_specialize=["parts"])
def _finish_gradients(
    partial: tl.tensor, sums: tl.tensor, moments: tl.tensor, weight: tl.tensor, bias: tl.tensor,
    gain: tl.tensor, parts: tl.tensor, SCALED: tl.constexpr, PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` gets the bias's and the weight's gradients, then each channel's part of shift's and gain's."""
    wait_for_turn()
    channel, channels = tl.program_id(0), tl.num_programs(0)
    plain = _total(partial, channel, parts, PARTS)
    weighted = _total(partial, channels + channel, parts, PARTS) * tl.load(moments + channels + channel)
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
    KIND: tl.constexpr, DEPTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    channel, channels = _channels(BLOCK)
    # Here, as a launch of its own would take longer than the sums.
    if KIND == "scaled_relu" and tl.program_id(0) + tl.program_id(1) == 0:
        _sum_channels(sums + 2 * channels, d_scalars, channels)
        _sum_channels(sums + 3 * channels, d_scalars + 1, channels)
    tile, parts = tl.program_id(1), tl.num_programs(1)
    next_x = _read(x, tile, pixels, channels, DEPTH, ROWS, BLOCK)
    next_dy = _read(dy, tile, pixels, eighths * 8, DEPTH, ROWS, BLOCK)
    mean, inverse_deviation, factor, offset = _per_channel(moments, weight, bias, channel, channels)
    plain = tl.load(sums + channel) * (1 / pixels)
    weighted = tl.load(sums + channels + channel) * (1 / pixels) * inverse_deviation
    if KIND == "scaled_relu":
        gain = tl.load(gain)
    while tile < tl.cdiv(pixels, DEPTH * ROWS):
        value, after = next_x, next_dy
        next_x = _read(x, tile + parts, pixels, channels, DEPTH, ROWS, BLOCK)
        next_dy = _read(dy, tile + parts, pixels, eighths * 8, DEPTH, ROWS, BLOCK)
        centred = value.to(tl.float32) - mean
        before = _before_activation(after.to(tl.float32), centred * factor + offset, KIND)
        if KIND == "scaled_relu":
            before *= gain
        start, places, inside = _places(tile, pixels, channels, DEPTH, ROWS, BLOCK)
        tl.store(dx + start + places, (before - plain - centred * weighted) * factor, inside)
        tile += parts


def _pass_over(x: Tensor, tiling: Tiling) -> tuple[tuple[int, int], dict[str, int]]:
    """The grid, and the tile's shape."""
    channels = x.shape[1]
    pixels, block = x.numel() // channels, math.gcd(channels, 64)
    rows = 32 * tiling.warps * 8 // block
    depth = tiling.depth * 2 // x.element_size()  # float32 takes twice the registers
    parts = min(triton.cdiv(pixels, depth * rows), max(1, tiling.programs * block // channels))
    tile = {"DEPTH": depth, "ROWS": rows, "BLOCK": block, "num_warps": tiling.warps}
    return (channels // block, parts), tile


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
        y: Tensor,
    ) -> Tensor:
        channels = x.shape[1]
        pixels = x.numel() // channels
        grid, tile = _pass_over(x, SUMMING)
        partial, moments = weight.new_empty(2, channels, grid[1]), weight.new_empty(2, channels)
        running = norm.running_mean, norm.running_var, norm.num_batches_tracked
        _sum_moments[grid](x, partial, pixels, **tile)
        _finish_moments[(channels,)](
            x, partial, moments, *running, pixels, grid[1], norm.momentum, norm.eps, SUMMING.programs
        )
        grid, tile = _pass_over(x, ACTIVATING)
        # A stride in eighths tells the compiler that it may move 16 bytes at once.
        eighths = y.permute(0, 2, 3, 1).view(pixels, channels).stride(0) // 8
        _activate[grid](x, y, moments, weight, bias, gain, shift, pixels, eighths, kind, **tile)
        ctx.save_for_backward(x, moments, weight, bias, gain)
        ctx.kind = kind
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, weight, bias, gain = ctx.saved_tensors
        channels = x.shape[1]
        grid, tile = _pass_over(x, SUMMING)
        dy, dx = pixel_rows(gradient), torch.empty_like(x)
        shape = len(dy), dy.stride(0) // 8, ctx.kind
        partial, sums = weight.new_empty(3, channels, grid[1]), weight.new_empty(4, channels)
        _sum_gradients[grid](x, dy, partial, moments, weight, bias, *shape, **tile)
        _finish_gradients[(channels,)](
            partial, sums, moments, weight, bias, gain, grid[1], gain is not None, SUMMING.programs
        )
        d_scalars = weight.new_empty(2, 1)
        grid, tile = _pass_over(x, INPUT_GRADIENT)
        _input_gradient[grid](x, dy, dx, sums, moments, weight, bias, gain, d_scalars, *shape, **tile)
        d_shift, d_gain = (None, None) if gain is None else d_scalars
        return dx, sums[1], sums[0], d_gain, d_shift, None, None, None


def norm_and_activate(
    x: Tensor,
    norm: nn.BatchNorm2d,
    kind: str,
    gain: Tensor | None,
    shift: Tensor | None,
    home: Tensor | None = None,
) -> Tensor:
    """What `ConvNorm.normalise` does. `x` is channels-last, with a multiple of 8 channels."""
    if home is None:
        home = torch.empty_like(x)
    return _NormAndActivate.apply(x, norm.weight, norm.bias, gain, shift, norm, kind, home)
