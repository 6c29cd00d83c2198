"""Box geometry. A box is (centre x, centre y, width, height); everything broadcasts over leading axes."""

import functools

import torch
from torch import Tensor

BINS = 33
"""An edge is predicted as a distribution over this many offsets."""
EDGE_SCALE = 4.0
"""Offsets are in units of the reference box's size over this."""
EDGE_REACH = 0.5
"""The last bin but one moves an edge by this share of the reference box's size, the last by twice that."""
_TINY = 1e-16


def corners(boxes: Tensor) -> tuple[Tensor, Tensor]:
    """Top left and bottom right. Refined edges can cross; such a box counts as empty."""
    centre, size = boxes.chunk(2, -1)
    half = size.clamp(min=0) / 2
    return centre - half, centre + half


def _area(size: Tensor) -> Tensor:
    width, height = size.unbind(-1)
    return width * height


def iou_and_giou(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    (low, high), (other_low, other_high) = corners(first), corners(second)
    shared = _area((high.minimum(other_high) - low.maximum(other_low)).clamp(min=0))
    union = (_area(high - low) + _area(other_high - other_low) - shared).clamp(min=_TINY)
    hull = _area(high.maximum(other_high) - low.minimum(other_low)).clamp(min=_TINY)
    iou = shared / union
    return iou, iou - (hull - union) / hull


def mostly_inside(boxes: Tensor, regions: Tensor) -> Tensor:
    """Whether more than half of a box's own area lies in the region. Never so for an empty region."""
    (low, high), (region_low, region_high) = corners(boxes), corners(regions)
    shared = _area((high.minimum(region_high) - low.maximum(region_low)).clamp(min=0))
    return shared > _area(high - low) / 2


def bin_offsets(reach: Tensor, scale: Tensor) -> Tensor:
    """The offset that each bin stands for: close together near 0, far apart at the ends."""
    inner = BINS // 2 - 1
    bound = reach * scale
    steps = torch.arange(1, inner + 1, dtype=bound.dtype, device=bound.device) / inner
    outward = torch.cat([(bound + 1) ** steps - 1, 2 * bound])
    return torch.cat([-outward.flip(0), torch.zeros_like(bound), outward])


def move_edges(reference: Tensor, offsets: Tensor, scale: Tensor) -> Tensor:
    """The reference box with its left, top, right and bottom edges moved outwards by `offsets`."""
    centre, size = reference.chunk(2, -1)
    before, after = offsets.chunk(2, -1)
    unit = size / scale
    return torch.cat([centre + (after - before) * (unit / 2), size + (after + before) * unit], -1)


@functools.cache
def standard_offsets(device: torch.device, dtype: torch.dtype) -> Tensor:
    one = torch.ones(1, dtype=dtype, device=device)
    return bin_offsets(one * EDGE_REACH, one * EDGE_SCALE)


def edge_bins(reference: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Undoes `move_edges`: for each edge, the bin just below its offset and the share of the bin above."""
    centre, size = reference.chunk(2, -1)
    low, high = corners(target)
    unit = (size / EDGE_SCALE).clamp(min=_TINY)
    offsets = torch.cat([(centre - low) / unit, (high - centre) / unit], -1) - EDGE_SCALE / 2
    table = standard_offsets(offsets.device, offsets.dtype)
    below = (torch.bucketize(offsets, table, right=True) - 1).clamp(0, BINS - 2)
    start = table[below]
    return below, ((offsets - start) / (table[below + 1] - start)).clamp(0, 1)
