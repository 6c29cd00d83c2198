"""What the Gluon kernels share. Gluon is Triton's dialect with explicit warps, layouts and waits.

Each kernel runs one program a multiprocessor, which stays and takes its share of the jobs. A program is a
warp that loads and two warpgroups that compute, each on tiles of 64 rows.
"""

import math

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.extra import libdevice

from models.micropllm.model import ROPE_BASE

ROWS, HALF = gl.constexpr(128), gl.constexpr(64)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the warpgroups
LOG2_E = gl.constexpr(math.log2(math.e))
_LOG2_ROPE_BASE = gl.constexpr(math.log2(ROPE_BASE))
# Each warpgroup starts with a third of the registers. The workers are the second warpgroup and the loading
# warp, which hands most of its registers to the other two.
OPTIONS = {"num_warps": 4, "maxnreg": 168}
WORKER_WARPS, WORKER_REGISTERS = gl.constexpr((4, 1)), gl.constexpr((240, 24))


def launch(kernel: triton.JITFunction, device: torch.device, jobs: int, *arguments: object) -> None:
    """The kernel gets the number of jobs as its last argument."""
    programs = min(jobs, torch.cuda.get_device_properties(device).multi_processor_count)
    kernel[(programs,)](*arguments, jobs, **OPTIONS)


@gluon.jit
def share(jobs: gl.tensor) -> gl.tensor:
    """How many jobs this program takes."""
    return gl.cdiv(jobs - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def job(n: gl.tensor) -> gl.tensor:
    """This program's n-th job."""
    return gl.program_id(0) + n * gl.num_programs(0)


@gluon.constexpr_function
def layout(columns: int) -> gl.NVMMADistributedLayout:
    """How a warpgroup holds a product's result."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> gl.tensor:
    return gl.zeros([HALF, COLUMNS], gl.float32, layout(COLUMNS))


@gluon.jit
def rows(start: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    """The row numbers of a result with that many columns."""
    return start + gl.arange(0, HALF, gl.SliceLayout(1, layout(COLUMNS)))


@gluon.jit
def columns(start: gl.tensor, COLUMNS: gl.constexpr) -> gl.tensor:
    return start + gl.arange(0, COLUMNS, gl.SliceLayout(0, layout(COLUMNS)))


@gluon.jit
def rotate(
    x: gl.tensor, position: gl.tensor, channel: gl.tensor, HEAD: gl.constexpr, DIRECTION: gl.constexpr
) -> gl.tensor:
    """RoPE on a result whose corner is at that position and channel, and whose pairs are neighbours.

    The hardware's sine is cheaper than reading a table, and far finer than bf16.
    """
    a, b = x.reshape(HALF, x.shape[1] // 2, 2).split()
    positions = position + gl.arange(0, HALF, gl.SliceLayout(1, a.type.layout))
    pairs = (channel // 2 + gl.arange(0, a.shape[1], gl.SliceLayout(0, a.type.layout))) % (HEAD // 2)
    frequencies = gl.exp2(pairs.to(gl.float32) * (-2 * _LOG2_ROPE_BASE / HEAD))
    angles = (DIRECTION * positions)[:, None] * frequencies[None, :]
    cos, sin = libdevice.fast_cosf(angles), libdevice.fast_sinf(angles)
    rotated = gl.join(a * cos - b * sin, a * sin + b * cos).reshape(x.shape)
    return gl.convert_layout(rotated, x.type.layout, assert_trivial=True)
