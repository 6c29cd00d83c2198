"""A matrix product that hands its accumulator to two functions, `before` and `after` the sum.

The two warpgroups take turns at 128 x 128 tiles, each held as an upper and a lower half. One's work before
and after its sum so overlaps the other's sum.
"""

from collections.abc import Sequence

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from models.micropllm.tuned.kernels import ring, warps
from models.micropllm.tuned.kernels.renamed import async_store, barrier
from models.micropllm.tuned.kernels.warps import FIRST, HALF, ROWS, SECOND

COLUMNS, DEPTH = gl.constexpr(128), gl.constexpr(64)


def launch(
    a: Tensor,
    b: Tensor,
    before: triton.JITFunction,
    after: triton.JITFunction,
    outputs: Sequence[Tensor],
    arguments: tuple[object, ...],
) -> None:
    """For each half tile of a @ b, with `row` and `column` its corner:

    total, state = before(arguments, row, column, N)
    after(total + the product, state, arguments, targets, row, column, N)

    `after` gives `write` a half tile for each of the one or two `outputs`, for which `targets` stands.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    left = ring.source(a, [ROWS, DEPTH])
    right = ring.source(b.T, [COLUMNS, DEPTH]) if b.stride(0) == 1 else ring.source(b, [DEPTH, COLUMNS])
    first, second, *_ = *(ring.source(output, [HALF, COLUMNS]) for output in outputs), None
    tiles = (rows // ROWS.value) * (columns // COLUMNS.value)
    warps.launch(
        _matmul, a.device, tiles, left, right, first, second, arguments, before, after, columns, depth
    )


@gluon.jit
def write(targets: gl.tuple, row: gl.tensor, column: gl.tensor, values: gl.tuple) -> None:
    """Send half tiles on their way to memory."""
    tma.store_wait(0)
    barrier()
    for i in gl.static_range(len(targets)):
        targets[i][1].store(values[i].to(gl.bfloat16))
    fence_async_shared()
    barrier()
    for i in gl.static_range(len(targets)):
        async_store(targets[i][0], [row, column], targets[i][1])


@gluon.jit
def _matmul(
    a: gl.tensor,
    b: gl.tensor,
    first: gl.tensor,
    second: gl.tensor | None,
    arguments: gl.tuple,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    tiles: int,
) -> None:
    outputs = (first,) if second is None else (first, second)
    # As many slots as fit in shared memory beside a staging buffer for each output and warpgroup.
    operands = ring.create((a, b), 7 - len(outputs), READERS=1)
    staging = [(o, gl.allocate_shared_memory(o.dtype, [2, HALF, COLUMNS], o.layout)) for o in outputs]
    batons = ring.barriers(3, 1)  # one for each warpgroup, and one that is always open
    turns = warps.share(tiles)
    gl.warp_specialize(
        [
            (_compute, (FIRST, operands, batons, staging, arguments, turns, BEFORE, AFTER, N, K)),
            (_compute, (SECOND, operands, batons, staging, arguments, turns, BEFORE, AFTER, N, K)),
            (_load, (operands, a, b, turns, N, K)),
        ],
        warps.WORKER_WARPS,
        warps.WORKER_REGISTERS,
    )


@gluon.jit
def _corner(turn: gl.tensor, N: gl.constexpr) -> gl.tuple:
    tile = warps.job(turn)
    return tile // (N // COLUMNS) * ROWS, tile % (N // COLUMNS) * COLUMNS


@gluon.jit
def _load(
    operands: gl.tuple, a: gl.tensor, b: gl.tensor, turns: gl.tensor, N: gl.constexpr, K: gl.constexpr
) -> None:
    for turn in range(turns):
        row, column = _corner(turn, N)
        for step in range(K // DEPTH):
            corner = (column, step * DEPTH) if b.block_shape[0] == COLUMNS else (step * DEPTH, column)
            ring.fill(operands, turn * (K // DEPTH) + step, (a, b), ((row, step * DEPTH), corner))


@gluon.jit
def _compute(
    GROUP: gl.constexpr,
    operands: gl.tuple,
    batons: gl.shared_memory_descriptor,
    staging: gl.tuple,
    arguments: gl.tuple,
    turns: gl.tensor,
    BEFORE: gl.constexpr,
    AFTER: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    targets = [(pair[0], pair[1].index(GROUP)) for pair in staging]
    for turn in range(GROUP, turns, 2):
        row, column = _corner(turn, N)
        upper, upper_state = BEFORE(arguments, row, column, N)
        lower, lower_state = BEFORE(arguments, row + HALF, column, N)
        # The baton says that the next slots are this warpgroup's. The first one starts with it.
        mbarrier.wait(batons.index(GROUP), (turn // 2 + 1 - GROUP) & 1)
        n = turn * (K // DEPTH)
        sums = _start(operands, n, upper, lower)
        for step in range(1, K // DEPTH):
            sums = _start(operands, n + step, sums[0], sums[1])
            ring.release(operands, n + step - 1)
        mbarrier.arrive(batons.index(1 - GROUP))
        upper, lower = warpgroup_mma_wait(0, sums)
        ring.release(operands, n + K // DEPTH - 1)
        AFTER(upper, upper_state, arguments, targets, row, column, N)
        # Passes at once, but the assembler moves no work across a wait. It would mix the halves and spill.
        mbarrier.wait(batons.index(2), 1)
        AFTER(lower, lower_state, arguments, targets, row + HALF, column, N)
    tma.store_wait(0)


@gluon.jit
def _start(operands: gl.tuple, n: gl.tensor, upper: gl.tensor, lower: gl.tensor) -> gl.tuple:
    """Start the n-th slot's two products, and wait for those of the slot before."""
    a, b = ring.take(operands, n)
    right = b.permute((1, 0)) if b.shape[0] == COLUMNS else b
    upper_sum = warpgroup_mma(a.slice(0, HALF), right, upper, is_async=True)
    lower_sum = warpgroup_mma(a.slice(HALF, HALF), right, lower, is_async=True)
    return warpgroup_mma_wait(2, [upper_sum, lower_sum])
