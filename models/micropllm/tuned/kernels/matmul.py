"""A matrix product that hands its accumulator to two functions, `before` and `after` the sum.

The two warpgroups take turns at 128 x 128 tiles, each held as an upper and a lower half. One's work before
and after its sum so overlaps the other's sum.
"""

from collections.abc import Sequence

import torch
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
_SHARED_BYTES = 224 * 1024  # the barriers need some of the 227 KiB


def launch(
    a: Tensor,
    b: Tensor,
    before: triton.JITFunction,
    after: triton.JITFunction,
    outputs: Sequence[Tensor],
    arguments: tuple[object, ...],
    inputs: Sequence[Tensor] = (),
    gather: triton.JITFunction | None = None,
) -> None:
    """For each half tile of a @ b, with `row` and `column` its corner:

    total, state = before(arguments, row, column, N)
    total += the product
    total = gather(total, a half tile of each of the `inputs`), if there are any
    after(total, state, arguments, targets, row, column, N)

    `after` gives `write` a half tile for each of the `outputs`, for which `targets` stands. There may be two
    inputs and two outputs, each of the product's shape.
    """
    (rows, depth), columns = a.shape, b.shape[1]
    left = ring.source(a, [ROWS, DEPTH])
    right = ring.source(b.T, [COLUMNS, DEPTH]) if b.stride(0) == 1 else ring.source(b, [DEPTH, COLUMNS])
    tiles = (rows // ROWS.value) * (columns // COLUMNS.value)
    # The operands get the shared memory that a tile of each input and output leaves.
    others = ROWS.value * COLUMNS.value * sum(tensor.itemsize for tensor in (*inputs, *outputs))
    slots = (_SHARED_BYTES - others) // ((ROWS.value + COLUMNS.value) * DEPTH.value * a.itemsize)
    warps.launch(
        _matmul, a.device, tiles, left, right, *_two_sources(inputs), *_two_sources(outputs), arguments,
        before, gather, after, slots, columns, depth,
    )  # fmt: skip


def _two_sources(tensors: Sequence[Tensor]) -> list[object]:
    """A kernel cannot take descriptors in a tuple."""
    return [ring.source(tensor, [HALF, COLUMNS]) for tensor in tensors] + [None] * (2 - len(tensors))


@gluon.jit
def write_sums(
    parts: gl.tensor, row: gl.tensor, column: gl.tensor, values: gl.tensor, N: gl.constexpr
) -> None:
    """A half tile's share of its rows' sums. `parts` has a column for each column of tiles."""
    gl.store(parts + warps.rows(row, COLUMNS) * (N // COLUMNS) + column // COLUMNS, gl.sum(values, 1))


def parts_for(result: Tensor) -> Tensor:
    """For `write_sums`."""
    return result.new_empty(len(result), result.shape[1] // COLUMNS.value, dtype=torch.float32)


@gluon.jit
def write(targets: gl.tuple, row: gl.tensor, column: gl.tensor, values: gl.tuple) -> None:
    """Send half tiles on their way to memory."""
    tma.store_wait(0)
    barrier()
    for i in gl.static_range(len(targets)):
        targets[i][1].store(values[i].to(targets[i][1].dtype))
    fence_async_shared()
    barrier()
    for i in gl.static_range(len(targets)):
        async_store(targets[i][0], [row, column], targets[i][1])


@gluon.jit
def _matmul(
    a: gl.tensor,
    b: gl.tensor,
    input_0: gl.tensor | None,
    input_1: gl.tensor | None,
    output_0: gl.tensor,
    output_1: gl.tensor | None,
    arguments: gl.tuple,
    BEFORE: gl.constexpr,
    GATHER: gl.constexpr,
    AFTER: gl.constexpr,
    SLOTS: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
    tiles: int,
) -> None:
    inputs = () if input_0 is None else (input_0,) if input_1 is None else (input_0, input_1)
    outputs = (output_0,) if output_1 is None else (output_0, output_1)
    operands = ring.create((a, b), SLOTS, READERS=1)
    # Barriers that nothing uses are put inside a buffer, which gives NaNs when processes share the card.
    halves = () if input_0 is None else ring.create(inputs, 2, READERS=1)
    staging = [(o, gl.allocate_shared_memory(o.dtype, [2, HALF, COLUMNS], o.layout)) for o in outputs]
    batons = ring.barriers(3, 1)  # one for each warpgroup, and one that is always open
    shared = operands, halves, batons, staging
    gl.warp_specialize(
        [
            (_compute, (FIRST, shared, arguments, tiles, BEFORE, GATHER, AFTER, N, K)),
            (_compute, (SECOND, shared, arguments, tiles, BEFORE, GATHER, AFTER, N, K)),
            (_load, (operands, halves, a, b, inputs, tiles, N, K)),
        ],
        warps.WORKER_WARPS,
        warps.WORKER_REGISTERS,
    )


@gluon.jit
def _corner(turn: gl.tensor, tiles: gl.tensor, N: gl.constexpr) -> gl.tuple:
    """Tiles follow each other along the shorter side, so that the larger operand is fetched once."""
    tile, across = warps.job(turn), N // COLUMNS
    down = tiles // across
    row = gl.where(down < across, tile % down, tile // across)
    column = gl.where(down < across, tile // down, tile % across)
    return row * ROWS, column * COLUMNS


@gluon.jit
def _load(
    operands: gl.tuple,
    halves: gl.tuple,
    a: gl.tensor,
    b: gl.tensor,
    inputs: gl.tuple,
    tiles: gl.tensor,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    for turn in range(warps.share(tiles)):
        row, column = _corner(turn, tiles, N)
        for step in range(K // DEPTH - 1):
            _load_operands(operands, a, b, turn, step, row, column, K)
        # Not after the last operands: their reader could then take the other warpgroup's halves for its own.
        if len(inputs) > 0:
            ring.fill(halves, 2 * turn, inputs, ((row, column), (row, column)))
            ring.fill(halves, 2 * turn + 1, inputs, ((row + HALF, column), (row + HALF, column)))
        _load_operands(operands, a, b, turn, K // DEPTH - 1, row, column, K)


@gluon.jit
def _load_operands(
    operands: gl.tuple,
    a: gl.tensor,
    b: gl.tensor,
    turn: gl.tensor,
    step: gl.tensor,
    row: gl.tensor,
    column: gl.tensor,
    K: gl.constexpr,
) -> None:
    corner = (column, step * DEPTH) if b.block_shape[0] == COLUMNS else (step * DEPTH, column)
    ring.fill(operands, turn * (K // DEPTH) + step, (a, b), ((row, step * DEPTH), corner))


@gluon.jit
def _compute(
    GROUP: gl.constexpr,
    shared: gl.tuple,
    arguments: gl.tuple,
    tiles: gl.tensor,
    BEFORE: gl.constexpr,
    GATHER: gl.constexpr,
    AFTER: gl.constexpr,
    N: gl.constexpr,
    K: gl.constexpr,
) -> None:
    operands, halves, batons, staging = shared
    targets = [(pair[0], pair[1].index(GROUP)) for pair in staging]
    for turn in range(GROUP, warps.share(tiles), 2):
        row, column = _corner(turn, tiles, N)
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
        if GATHER is not None:
            upper = _gather(halves, 2 * turn, upper, GATHER)
            lower = _gather(halves, 2 * turn + 1, lower, GATHER)
        AFTER(upper, upper_state, arguments, targets, row, column, N)
        # Passes at once, but the assembler moves no work across a wait. It would mix the halves and spill.
        mbarrier.wait(batons.index(2), 1)
        AFTER(lower, lower_state, arguments, targets, row + HALF, column, N)
    tma.store_wait(0)


@gluon.jit
def _gather(halves: gl.tuple, n: gl.tensor, total: gl.tensor, GATHER: gl.constexpr) -> gl.tensor:
    total = GATHER(total, [half.load(warps.layout(COLUMNS)) for half in ring.take(halves, n)])
    fence_async_shared()  # the copy engine writes there next
    barrier()
    ring.release(halves, n)
    return total


@gluon.jit
def _start(operands: gl.tuple, n: gl.tensor, upper: gl.tensor, lower: gl.tensor) -> gl.tuple:
    """Start the n-th slot's two products, and wait for those of the slot before."""
    a, b = ring.take(operands, n)
    right = b.permute((1, 0)) if b.shape[0] == COLUMNS else b
    upper_sum = warpgroup_mma(a.slice(0, HALF), right, upper, is_async=True)
    lower_sum = warpgroup_mma(a.slice(HALF, HALF), right, lower, is_async=True)
    return warpgroup_mma_wait(2, [upper_sum, lower_sum])
