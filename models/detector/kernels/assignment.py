"""Exact least-cost assignment on the device: shortest augmenting paths, one program a problem.

This is the method of Crouse (2016) that SciPy uses, with the same float64 sums in the same order and the
same choice among equal columns, so that ties fall the same way. All state is a vector over the columns;
a row's dual variable travels with the column that holds the row.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _at(vector: tl.tensor, here: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(here, vector, 0))


@triton.jit(do_not_specialize=["capacity", "queries"])
def _solve(
    costs: tl.tensor, counts: tl.tensor, matchings: tl.tensor, capacity: tl.tensor, queries: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    problem = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    costs += problem.to(tl.int64) * capacity * queries
    targets = tl.load(counts + tl.program_id(0)).to(tl.int32)
    # Every row gets a column, so the rows are whichever side is smaller.
    flipped = targets > queries
    rows, columns = tl.minimum(targets, queries), tl.maximum(targets, queries)
    row_stride, column_stride = tl.where(flipped, 1, queries), tl.where(flipped, queries, 1)

    column = tl.arange(0, BLOCK)
    holder = tl.full((BLOCK,), -1, tl.int32)
    holder_dual = tl.zeros((BLOCK,), tl.float64)
    dual = tl.zeros((BLOCK,), tl.float64)
    new_row = 0
    while new_row < rows:
        distance = tl.full((BLOCK,), float("inf"), tl.float64)
        came_from = tl.full((BLOCK,), -1, tl.int32)
        # Where each column stands in SciPy's list of those not yet reached; negative once it has left.
        position = columns - 1 - column
        waiting = columns
        row = new_row
        reached = -1
        row_dual = tl.zeros((), tl.float64)
        shortest = tl.zeros((), tl.float64)
        while row >= 0:
            cost = tl.load(costs + row * row_stride + column * column_stride, position >= 0, 0.0)
            through = shortest + cost.to(tl.float64) - row_dual - dual
            shorter = (position >= 0) & (through < distance)
            came_from = tl.where(shorter, reached, came_from)
            distance = tl.where(shorter, through, distance)
            shortest = tl.min(tl.where(position >= 0, distance, float("inf")))
            # Among the nearest columns: the last free one in the list, or else the first.
            preference = tl.where(holder < 0, BLOCK + position, BLOCK - 1 - position)
            preference = tl.where((position >= 0) & (distance == shortest), preference, -1)
            here = preference == tl.max(preference)
            reached = _at(column, here)
            row = _at(holder, here)
            row_dual = _at(holder_dual, here)
            waiting -= 1
            position = tl.where(here, -1, tl.where(position == waiting, _at(position, here), position))

        slack = tl.where((position < 0) & (column < columns), shortest - distance, 0.0)
        holder_dual += slack
        dual -= slack
        while reached >= 0:
            here = column == reached
            reached = _at(came_from, here)
            source = column == reached
            holder = tl.where(here, tl.where(reached < 0, new_row, _at(holder, source)), holder)
            holder_dual = tl.where(
                here, tl.where(reached < 0, shortest, _at(holder_dual, source)), holder_dual
            )
        new_row += 1

    query, target = tl.where(flipped, holder, column), tl.where(flipped, column, holder)
    tl.store(matchings + problem * queries + query, target, holder >= 0)


def solve(cost: Tensor, counts: Tensor) -> Tensor:
    """What `criterion.tuned.assign` does. Every cost must be finite."""
    groups, batch, capacity, queries = cost.shape
    matchings = torch.full((groups, batch, queries), -1, device=cost.device)
    block = triton.next_power_of_2(max(capacity, queries, 128))
    _solve[(batch, groups)](cost.contiguous(), counts, matchings, capacity, queries, block)
    return matchings
