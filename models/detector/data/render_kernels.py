"""`render` in two launches a batch, which read the decoded images where they lie."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = 4, 32
_GEOMETRY, _COLOURS = tl.constexpr(11), tl.constexpr(8)  # numbers an image in each table


@triton.jit
def _image(geometry: tl.tensor) -> tuple[tl.tensor, ...]:
    """Its first pixel, its strides for a channel, a row and a column, and its height and width."""
    first = tl.load(geometry).to(tl.pointer_type(tl.uint8))
    height, width = tl.load(geometry + 4).to(tl.int32), tl.load(geometry + 5).to(tl.int32)
    return first, tl.load(geometry + 1), tl.load(geometry + 2), tl.load(geometry + 3), height, width


@triton.jit
def _read(at: tl.tensor, plane: tl.tensor, wanted: tl.tensor | None) -> tuple[tl.tensor, ...]:
    red, green, blue = tl.load(at, wanted), tl.load(at + plane, wanted), tl.load(at + 2 * plane, wanted)
    return red.to(tl.float32), green.to(tl.float32), blue.to(tl.float32)


@triton.jit
def _grey(rgb: tl.tuple) -> tl.tensor:
    return 0.299 * rgb[0] + 0.587 * rgb[1] + 0.114 * rgb[2]


@triton.jit
def _within(x: tl.tensor, top: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, 0.0), top)


@triton.jit
def _blend(rgb: tl.tuple, other: tl.tensor, factor: tl.tensor) -> tuple[tl.tensor, ...]:
    rest = other * (1 - factor)
    red, green, blue = rgb[0] * factor + rest, rgb[1] * factor + rest, rgb[2] * factor + rest
    return _within(red, 255.0), _within(green, 255.0), _within(blue, 255.0)


@triton.jit
def _level(sixths: tl.tensor) -> tl.tensor:
    """Of a channel, from 0 to 1, where the hue is that far from its own."""
    return _within(tl.abs(sixths - 6 * tl.floor(sixths / 6) - 3) - 1, 1.0)


@triton.jit
def _between_means(rgb: tl.tuple, mean: tl.tensor, colour: tl.tensor) -> tuple[tl.tensor, ...]:
    """The early contrast, saturation and hue."""
    rgb = _blend(rgb, mean, tl.load(colour + 1))
    red, green, blue = _blend(rgb, _grey(rgb), tl.load(colour + 2))
    low, high = tl.minimum(tl.minimum(red, green), blue), tl.maximum(tl.maximum(red, green), blue)
    chroma = high - low
    beyond_red = tl.where(high == green, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = tl.where(high == red, green - blue, beyond_red) / tl.maximum(chroma, 1e-6) + 6 * tl.load(colour + 3)
    return low + chroma * _level(hue), low + chroma * _level(hue - 2), low + chroma * _level(hue - 4)


@triton.jit
def _mean_greys(geometry: tl.tensor, colours: tl.tensor, means: tl.tensor, SIDE: tl.constexpr) -> None:
    """What the two contrasts turn about, from a thumbnail."""
    number = tl.program_id(0)
    first, plane, down, across, height, width = _image(geometry + number * _GEOMETRY)
    colour, pixel = colours + number * _COLOURS, tl.arange(0, SIDE * SIDE)
    row = (2 * (pixel // SIDE) + 1) * height // (2 * SIDE)
    column = (2 * (pixel % SIDE) + 1) * width // (2 * SIDE)
    rgb = _blend(_read(first + row * down + column * across, plane, None), 0.0, tl.load(colour))
    early = tl.sum(_grey(rgb)) / (SIDE * SIDE)
    tl.store(means + 2 * number, early)
    tl.store(means + 2 * number + 1, tl.sum(_grey(_between_means(rgb, early, colour))) / (SIDE * SIDE))


@triton.jit
def _weight(tap: tl.tensor, end: tl.tensor, centre: tl.tensor, slope: tl.tensor) -> tl.tensor:
    return tl.where(tap < end, tl.maximum(1 - tl.abs(tap + 0.5 - centre) * slope, 0.0), 0.0)


@triton.jit
def _filter(
    position: tl.tensor, span: tl.tensor, extent: tl.tensor, side: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The triangle along one axis: where its taps on the image begin and end, its centre and slope, and
    the sum of its weights on image and border together. `span` points to the window's start and length."""
    start, length = tl.load(span).to(tl.int32), tl.load(span + 1).to(tl.int32)
    scale = length.to(tl.float32) / side
    centre, radius = start + (position + 0.5) * scale, tl.maximum(scale, 1.0)
    low = tl.maximum(tl.floor(centre - radius + 0.5).to(tl.int32), start)
    high = tl.minimum(tl.floor(centre + radius + 0.5).to(tl.int32), start + length)
    total, tap = tl.zeros_like(centre), 0
    while tap < 2 * radius + 1:
        total += _weight(low + tap, high, centre, 1 / radius)
        tap += 1
    return tl.maximum(low, 0), tl.minimum(high, extent), centre, 1 / radius, total


@triton.jit(do_not_specialize=["side"])
def _render(
    geometry: tl.tensor, colours: tl.tensor, means: tl.tensor, out: tl.tensor, side: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    number = tl.program_id(2)
    geometry += number * _GEOMETRY
    first, plane, down, across, height, width = _image(geometry)
    pixel = tl.arange(0, ROWS * COLUMNS)
    y, x = tl.program_id(1) * ROWS + pixel // COLUMNS, tl.program_id(0) * COLUMNS + pixel % COLUMNS
    source_y, source_x = tl.minimum(y, side - 1), tl.minimum(x, side - 1)
    source_x = tl.where(tl.load(geometry + 10) != 0, side - 1 - source_x, source_x)
    top, bottom, y_centre, y_slope, y_total = _filter(source_y, geometry + 6, height, side)
    left, right, x_centre, x_slope, x_total = _filter(source_x, geometry + 8, width, side)

    red = tl.zeros((ROWS * COLUMNS,), tl.float32)
    green, blue, total = red, red, red
    rows, columns, i = tl.max(bottom - top), tl.max(right - left), 0
    while i < rows:
        row_weight, j = _weight(top + i, bottom, y_centre, y_slope), 0
        at = first + (top + i) * down + left * across
        while j < columns:
            weight = row_weight * _weight(left + j, right, x_centre, x_slope)
            rgb = _read(at + j * across, plane, weight > 0)  # any byte is finite, and counts 0 times
            red += weight * rgb[0]
            green += weight * rgb[1]
            blue += weight * rgb[2]
            total += weight
            j += 1
        i += 1

    colour, share = colours + number * _COLOURS, 1 / tl.maximum(total, 1e-12)
    rgb = _blend((red * share, green * share, blue * share), 0.0, tl.load(colour))
    rgb = _between_means(rgb, tl.load(means + 2 * number), colour)
    red, green, blue = _blend(rgb, tl.load(means + 2 * number + 1), tl.load(colour + 4))
    # The black border comes last, as it must keep its colour.
    cover = total / (y_total * x_total)
    for channel in tl.static_range(3):
        source = tl.load(colour + 5 + channel)
        value = tl.where(source == 0, red, tl.where(source == 1, green, blue)) * cover
        place = ((3 * number.to(tl.int64) + channel) * side + y) * side + x
        tl.store(out + place, _within(value + 0.5, 255.0).to(tl.uint8), (y < side) & (x < side))


def describe(image: Tensor, window: Sequence[int]) -> list[int]:
    """A row of `geometry`. `window` is its top, height, left and width, and whether to flip."""
    if image.dtype != torch.uint8 or image.dim() != 3 or len(image) != 3:
        raise ValueError(f"expected uint8 [3, height, width], not {image.dtype} {list(image.shape)}")
    return [image.data_ptr(), *image.stride(), *image.shape[1:], *map(int, window)]


def render(geometry: Tensor, colours: Tensor, side: int, thumbnail: int) -> Tensor:
    """Each row of `colours` has the fields of a `Colour`, in their order."""
    count = len(geometry)
    means, out = colours.new_empty(count, 2), colours.new_empty(count, 3, side, side, dtype=torch.uint8)
    _mean_greys[(count,)](geometry, colours, means, thumbnail, num_warps=16)
    grid = triton.cdiv(side, _COLUMNS), triton.cdiv(side, _ROWS), count
    _render[grid](geometry, colours, means, out, side, _ROWS, _COLUMNS)
    return out
