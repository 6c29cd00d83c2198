"""What the attention kernels share: the division of the work, and arithmetic on tiles of one head.

A program takes 128 positions of one head at a time, its own rows, half for each warpgroup. Tiles are powers
of two, so a head is a pair of tiles, 64 + 32 channels for 96, and nothing is padded.
"""

from typing import TypeAlias

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from models.micropllm.model import Config
from models.micropllm.tuned.kernels import ring, warps
from models.micropllm.tuned.kernels.warps import HALF, ROWS, layout

Pair: TypeAlias = gl.tuple


def sources(x: Tensor, rows: gl.constexpr, config: Config) -> tuple[TensorDescriptor, TensorDescriptor]:
    first = triton.next_power_of_2(config.head_size) // 2
    return ring.source(x, [rows, first]), ring.source(x, [rows, config.head_size - first])


def launch(kernel: triton.JITFunction, qkv: Tensor, config: Config, *arguments: object) -> None:
    jobs = len(qkv) * config.n_heads // (2 * ROWS.value)
    warps.launch(kernel, qkv.device, jobs, *arguments, config.context, config.n_heads, config.head_size)


@gluon.jit
def place(turn: gl.tensor, TIME: gl.constexpr, HEADS: gl.constexpr) -> gl.tuple:
    """A turn's head, its sequence's first token, its first position, and the head's offset in statistics.

    A job is a late tile and the matching early one, so under the causal mask all jobs take equally long.
    """
    job = warps.job(turn // 2)
    head, early = job // (TIME // ROWS // 2), job % (TIME // ROWS // 2) * ROWS
    return (
        head % HEADS,
        head // HEADS * TIME,
        gl.where(turn % 2 == 0, TIME - ROWS - early, early),
        head * TIME,
    )


@gluon.jit
def corners(pair: Pair, token: gl.tensor, channel: gl.tensor) -> gl.tuple:
    return (token, channel), (token, channel + pair[0].block_shape[1])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """How a warpgroup holds the left operand of a product with that many columns."""
    return gl.DotOperandLayout(0, layout(columns), 2)


@gluon.jit
def half(pair: Pair, GROUP: gl.constexpr) -> Pair:
    return [tile.slice(GROUP * HALF, HALF) for tile in pair]


@gluon.jit
def to_registers(pair: Pair, COLUMNS: gl.constexpr) -> Pair:
    return [tile.load(operand_layout(COLUMNS)) for tile in pair]


@gluon.jit
def zeros(like: Pair) -> Pair:
    return [warps.zeros(tile.shape[1]) for tile in like]


@gluon.jit
def start_scores(a: Pair, b: Pair) -> gl.tensor:
    """Start a @ b.T, as two asynchronous products."""
    total = warps.zeros(b[0].shape[0])
    total = warpgroup_mma(a[0], b[0].permute((1, 0)), total, use_acc=False, is_async=True)
    return warpgroup_mma(a[1], b[1].permute((1, 0)), total, is_async=True)


@gluon.jit
def start_mix(weights: gl.tensor, x: Pair, total: Pair) -> Pair:
    """Start total + weights @ x, as two asynchronous products."""
    first = gl.convert_layout(weights, operand_layout(x[0].shape[1]), assert_trivial=True)
    second = gl.convert_layout(weights, operand_layout(x[1].shape[1]), assert_trivial=True)
    return warpgroup_mma(first, x[0], total[0], is_async=True), warpgroup_mma(
        second, x[1], total[1], is_async=True
    )


@gluon.jit
def scale_rows(pair: Pair, factors: gl.tensor) -> Pair:
    return [x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout))[:, None] for x in pair]


@gluon.jit
def unrotate(d: Pair, position: gl.tensor, HEAD: gl.constexpr) -> Pair:
    return warps.rotate(d[0], position, 0, HEAD, -1), warps.rotate(d[1], position, d[0].shape[1], HEAD, -1)


@gluon.jit
def store(corner: gl.tensor, pair: Pair, STRIDE: gl.constexpr) -> None:
    _store(corner, pair[0], STRIDE)
    _store(corner + pair[0].shape[1], pair[1], STRIDE)


@gluon.jit
def _store(corner: gl.tensor, x: gl.tensor, STRIDE: gl.constexpr) -> None:
    WIDE: gl.constexpr = gl.BlockedLayout([1, 8], [256 // x.shape[1], x.shape[1] // 8], [4, 1], [1, 0])
    rows = gl.arange(0, HALF, gl.SliceLayout(1, WIDE))
    columns = gl.arange(0, x.shape[1], gl.SliceLayout(0, WIDE))
    gl.store(corner + rows[:, None] * STRIDE + columns[None, :], gl.convert_layout(x.to(gl.bfloat16), WIDE))
