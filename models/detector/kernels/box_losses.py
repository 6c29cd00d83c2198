"""The L1 and GIoU losses or their gradient, and what the other losses take from the boxes.

Where two edges are equal each has half of the gradient, as in PyTorch.
"""

import torch
import triton
import triton.language as tl

from models.detector.boxes import BINS, EDGE_SCALE

_BINS = tl.constexpr(BINS)
_EDGE_SCALE = tl.constexpr(EDGE_SCALE)
_TINY = tl.constexpr(1e-16)


@torch.inference_mode(False)
def _clamps_slope_at_zero() -> float:
    """It is 1 in torch 2.11, and 0 in 2.16."""
    zero = torch.zeros((), device="cpu", requires_grad=True)
    return torch.autograd.grad(zero.clamp(min=0), zero)[0].item()


_SLOPE_AT_ZERO = tl.constexpr(_clamps_slope_at_zero())


@triton.jit
def _span(box: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """On one axis: the centre, the size, and both ends."""
    centre, size = tl.load(box, live, 0.0), tl.load(box + 2, live, 0.0)
    half = tl.maximum(size, 0.0) / 2
    return centre, size, centre - half, centre + half


@triton.jit
def _lengths(box: tl.tensor, target: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """On one axis: the L1 distance, and the lengths of the box, the target, their overlap and their hull."""
    centre, size, low, high = _span(box, live)
    other_centre, other_size, other_low, other_high = _span(target, live)
    distance = tl.abs(centre - other_centre) + tl.abs(size - other_size)
    shared = tl.maximum(tl.minimum(high, other_high) - tl.maximum(low, other_low), 0.0)
    hull = tl.maximum(high, other_high) - tl.minimum(low, other_low)
    return distance, high - low, other_high - other_low, shared, hull


@triton.jit
def _areas(box: tl.tensor, target: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    """The L1 distance, and the areas of the overlap, the union and the hull."""
    dx, width, other_width, shared_x, hull_x = _lengths(box, target, live)
    dy, height, other_height, shared_y, hull_y = _lengths(box + 1, target + 1, live)
    shared = shared_x * shared_y
    union = width * height + other_width * other_height - shared
    return dx + dy, shared, tl.maximum(union, _TINY), tl.maximum(hull_x * hull_y, _TINY)


@triton.jit
def _target(
    targets: tl.tensor, owner: tl.tensor, row: tl.tensor, queries: tl.tensor, capacity: tl.tensor
) -> tl.tensor:
    """A query that has no target is given the image's first, and its losses count for nothing."""
    return targets + 4 * (row // queries * capacity + tl.maximum(owner, 0))


@triton.jit
def _place_among_bins(offset: tl.tensor, table: tl.tensor) -> tl.tensor:
    """The bin just below the offset, plus the share of the one above."""
    below = tl.zeros(offset.shape, tl.int32)
    for index in tl.static_range(1, _BINS - 1):
        below += tl.load(table + index) <= offset
    start = tl.load(table + below)
    share = (offset - start) / (tl.load(table + below + 1) - start)
    return below + tl.minimum(tl.maximum(share, 0.0), 1.0)


@triton.jit(do_not_specialize=["rows", "queries", "capacity", "layers"])
def box_losses(
    boxes: tl.tensor, targets: tl.tensor, union_owners: tl.tensor, per_pair: tl.tensor, own_owners: tl.tensor,
    table: tl.tensor, distances: tl.tensor, gaps: tl.tensor, union_ious: tl.tensor, own_ious: tl.tensor,
    true_bins: tl.tensor, rows: tl.tensor, queries: tl.tensor, capacity: tl.tensor, layers: tl.tensor,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    group, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    here, live = group * rows + row, row < rows
    box = boxes + 4 * here

    own_target = _target(targets, tl.load(own_owners + here, live, -1), row, queries, capacity)
    _, shared, union, _ = _areas(box, own_target, live)
    tl.store(own_ious + here, shared / union, live)

    owner = tl.load(union_owners + row, live, -1)
    target, paired = _target(targets, owner, row, queries, capacity), (owner >= 0).to(tl.float32)
    distance, shared, union, hull = _areas(box, target, live)
    share = paired / tl.load(per_pair)
    tl.store(distances + here, distance * share, live)
    tl.store(gaps + here, (1 - (shared / union - (hull - union) / hull)) * share, live)
    tl.store(union_ious + here, shared / union * paired, live)

    # The group after the layers' is the box whose edges they move.
    if group == layers:
        for axis in tl.static_range(2):
            centre, size, _, _ = _span(box + axis, live)
            _, _, low, high = _span(target + axis, live)
            unit = tl.maximum(size / _EDGE_SCALE, _TINY)
            before = _place_among_bins((centre - low) / unit - _EDGE_SCALE / 2, table)
            after = _place_among_bins((high - centre) / unit - _EDGE_SCALE / 2, table)
            tl.store(true_bins + 4 * row + axis, before, live)
            tl.store(true_bins + 4 * row + 2 + axis, after, live)


@triton.jit
def _sign(x: tl.tensor) -> tl.tensor:
    return (x > 0).to(tl.float32) - (x < 0).to(tl.float32)


@triton.jit
def _clamps_slope(x: tl.tensor) -> tl.tensor:
    return tl.where(x == 0, _SLOPE_AT_ZERO, (x > 0).to(tl.float32))


@triton.jit(do_not_specialize=["rows", "queries", "capacity"])
def box_gradients(
    boxes: tl.tensor, targets: tl.tensor, union_owners: tl.tensor, per_pair: tl.tensor,
    d_distances: tl.tensor, d_gaps: tl.tensor, d_boxes: tl.tensor, rows: tl.tensor, queries: tl.tensor,
    capacity: tl.tensor, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    group, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    here, live = group * rows + row, row < rows
    owner = tl.load(union_owners + row, live, -1)
    box, target = boxes + 4 * here, _target(targets, owner, row, queries, capacity)
    share = (owner >= 0).to(tl.float32) / tl.load(per_pair)
    d_distance, d_giou = tl.load(d_distances + group) * share, -tl.load(d_gaps + group) * share

    _, shared, union, hull = _areas(box, target, live)
    d_union = tl.where(union > _TINY, d_giou * (1 / hull - shared / union / union), 0.0)
    d_hull = tl.where(hull > _TINY, -d_giou * (union / hull / hull), 0.0)
    d_shared = d_giou / union - d_union
    for axis in tl.static_range(2):
        _, across, _, shared_across, hull_across = _lengths(box + 1 - axis, target + 1 - axis, live)
        centre, size, low, high = _span(box + axis, live)
        other_centre, other_size, other_low, other_high = _span(target + axis, live)
        overlap = tl.minimum(high, other_high) - tl.maximum(low, other_low)
        # An edge that lies within the target's moves the overlap, and one that lies beyond it the hull.
        d_within, d_beyond = _clamps_slope(overlap) * d_shared * shared_across, d_hull * hull_across
        high_within, low_within = (1 + _sign(other_high - high)) / 2, (1 + _sign(low - other_low)) / 2
        d_high = d_within * high_within + d_beyond * (1 - high_within)
        d_low = -d_within * low_within - d_beyond * (1 - low_within)
        d_size = _clamps_slope(size) * (d_union * across + (d_high - d_low) / 2)
        tl.store(d_boxes + 4 * here + axis, d_high + d_low + d_distance * _sign(centre - other_centre), live)
        tl.store(d_boxes + 4 * here + 2 + axis, d_size + d_distance * _sign(size - other_size), live)
