"""What several kernels share."""

import math

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice
from triton.tools.tensor_descriptor import TensorDescriptor

from models.micropllm.model import ROPE_BASE

LOG2_E = tl.constexpr(math.log2(math.e))
_LOG2_ROPE_BASE = tl.constexpr(math.log2(ROPE_BASE))


def tiles(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    """For the copy engine, which moves whole tiles and clips them at the matrix's edge."""
    return TensorDescriptor.from_tensor(matrix, [rows, columns])


@triton.jit
def frequencies(pairs: tl.tensor, HEAD: tl.constexpr) -> tl.tensor:
    """RoPE's angle a position for these pairs of channels."""
    return tl.exp2((pairs % (HEAD // 2)).to(tl.float32) * (-2 * _LOG2_ROPE_BASE / HEAD))


@triton.jit
def rotate_by(x: tl.tensor, angles: tl.tensor) -> tl.tensor:
    """Rotate neighbouring columns. The hardware's sine is cheaper than a table, and far finer than bf16."""
    cos, sin = libdevice.fast_cosf(angles), libdevice.fast_sinf(angles)
    a, b = x.reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(a * cos - b * sin, a * sin + b * cos).reshape(x.shape)
