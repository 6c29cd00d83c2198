"""What the attention kernels share: the division of the work, and arithmetic on tiles of one head.

A program takes 128 positions of one head at a time, its own rows, and each of its two warpgroups takes half of
them. Tiles are powers of two, so a head is a pair of tiles, 64 + 32 channels for 96, and nothing is padded.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from models.micropllm.model import Config
from models.micropllm.tuned.kernels import ring
from models.micropllm.tuned.kernels.common import frequencies, rotate_by

ROWS, HALF = gl.constexpr(128), gl.constexpr(64)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the warpgroups
Pair = gl.tuple
T = dict(programs=1, fwd=3, dq=4, dkv=4, held=0, fence=1)


def sources(x: Tensor, rows: int, config: Config) -> tuple[TensorDescriptor, TensorDescriptor]:
    first = triton.next_power_of_2(config.head_size) // 2
    return ring.source(x, [rows, first]), ring.source(x, [rows, config.head_size - first])


def launch(kernel: triton.JITFunction, qkv: Tensor, config: Config, time: int, *arguments: object) -> None:
    """One program a multiprocessor, which stays and takes its share of the jobs."""
    jobs = len(qkv) * config.n_heads // (2 * ROWS.value)
    programs = min(jobs, T["programs"] * (torch.cuda.get_device_properties(qkv.device).multi_processor_count if qkv.is_cuda else 132))
    kernel[(programs,)](*arguments, jobs, time, config.n_heads, config.head_size, num_warps=4, maxnreg=168)


@gluon.jit
def turns(jobs: gl.tensor) -> gl.tensor:
    """How many tiles of own rows this program takes."""
    return 2 * gl.cdiv(jobs - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def place(turn: gl.tensor, TIME: gl.constexpr, HEADS: gl.constexpr) -> gl.tuple:
    """A turn's head, its sequence's first token, its rows' first position, and the head's offset in statistics.

    A job is a late tile and the matching early one, so under the causal mask all jobs take equally long.
    """
    job = gl.program_id(0) + turn // 2 * gl.num_programs(0)
    head, early = job // (TIME // ROWS // 2), job % (TIME // ROWS // 2) * ROWS
    return head % HEADS, head // HEADS * TIME, gl.where(turn % 2 == 0, TIME - ROWS - early, early), head * TIME


@gluon.jit
def corners(pair: Pair, token: gl.tensor, channel: gl.tensor) -> gl.tuple:
    return (token, channel), (token, channel + pair[0].block_shape[1])


@gluon.constexpr_function
def layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a warpgroup holds a product's result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(columns: int) -> gl.DotOperandLayout:
    """How a warpgroup holds the left operand of a product with that many columns."""
    return gl.DotOperandLayout(0, layout(columns), 2)


@gluon.jit
def row_range(start: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, HALF, gl.SliceLayout(1, layout(COLUMNS)))


@gluon.jit
def column_range(start: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout(COLUMNS)))


@gluon.jit
def half(pair: Pair, GROUP: gl.constexpr) -> Pair:
    return [tile.slice(GROUP * HALF, HALF) for tile in pair]


@gluon.jit
def to_registers(pair: Pair, COLUMNS: gl.constexpr) -> Pair:
    return [tile.load(operand_layout(COLUMNS)) for tile in pair]


@gluon.jit
def zeros(like: Pair) -> Pair:
    return [_zeros(tile.shape[1]) for tile in like]


@gluon.jit
def _zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([HALF, COLUMNS], gl.float32, layout(COLUMNS))


@gluon.jit
def start_scores(a: Pair, b: Pair) -> gl.tensor:
    """Start a @ b.T, as two asynchronous products."""
    total = _zeros(b[0].shape[0])
    total = warpgroup_mma(a[0], b[0].permute((1, 0)), total, use_acc=False, is_async=True)
    return warpgroup_mma(a[1], b[1].permute((1, 0)), total, is_async=True)


@gluon.jit
def start_mix(weights: gl.tensor, x: Pair, total: Pair) -> Pair:
    """Start total + weights @ x, as two asynchronous products."""
    first = gl.convert_layout(weights, operand_layout(x[0].shape[1]), assert_trivial=True)
    second = gl.convert_layout(weights, operand_layout(x[1].shape[1]), assert_trivial=True)
    return warpgroup_mma(first, x[0], total[0], is_async=True), warpgroup_mma(second, x[1], total[1], is_async=True)


@gluon.jit
def scale_rows(pair: Pair, factors: gl.tensor) -> Pair:
    return [x * gl.convert_layout(factors, gl.SliceLayout(1, x.type.layout))[:, None] for x in pair]


@gluon.jit
def unrotate(d: Pair, start: gl.tensor, HEAD: gl.constexpr) -> Pair:
    """From the gradient of the scaled, rotated queries or keys to that of their projection."""
    return _unrotate(d[0], start, 0, HEAD), _unrotate(d[1], start, d[0].shape[1], HEAD)


@gluon.jit
def _unrotate(d: gl.tensor, start: gl.tensor, CHANNEL: gl.constexpr, HEAD: gl.constexpr) -> gl.tensor:
    a, _ = d.reshape(HALF, d.shape[1] // 2, 2).split()
    positions = start + gl.arange(0, HALF, gl.SliceLayout(1, a.type.layout))
    pairs = CHANNEL // 2 + gl.arange(0, a.shape[1], gl.SliceLayout(0, a.type.layout))
    return rotate_by(d * HEAD**-0.5, -positions[:, None] * frequencies(pairs, HEAD)[None, :])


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
