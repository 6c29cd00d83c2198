"""FP8 operands, and their products. Each tensor has one scale, and sums are taken in higher precision."""

from typing import NamedTuple

import torch
from torch import Tensor

from models.micropllm.model import Config

VALUES = torch.float8_e4m3fn
LARGEST_VALUE = torch.finfo(VALUES).max

# The other type would round a probability below 2e-6 to zero, and most of the vocabulary's are.
GRADIENTS = torch.float8_e5m2
GRADIENT_SCALE = 2.0**15
"""For the logits' gradient, which lies between -1 and 1. It is a power of two so that -1 stays exact."""

_ALIGNMENT = 16


def fp8_lack(config: Config, device: torch.device, dtype: torch.dtype) -> str | None:
    """What FP8 products need and do not have here. A CPU emulates them."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        return "a GPU of compute capability 8.9 or later"
    if dtype != torch.bfloat16:
        return "bf16 for the rest of the step"
    if any(size % _ALIGNMENT for size in (config.vocab_size, config.width, config.context)):
        return f"vocab_size, width and context in multiples of {_ALIGNMENT}"
    return None


class Fp8(NamedTuple):
    """The matrix `rows * unit`. A product sums along its operands' memory, hence the transpose."""

    rows: Tensor
    columns: Tensor
    unit: Tensor

    @classmethod
    def empty_like(cls, x: Tensor, dtype: torch.dtype, unit: Tensor) -> "Fp8":
        return cls(x.new_empty(x.shape, dtype=dtype), x.new_empty(x.T.shape, dtype=dtype), unit)

    @property
    def T(self) -> "Fp8":
        return Fp8(self.columns, self.rows, self.unit)


def product(a: Fp8, b: Fp8, *, short_sum: bool = False) -> Tensor:
    """`a @ b` in bf16. A short sum can stay in the matrix units, which add faster and less exactly."""
    return torch._scaled_mm(
        a.rows, b.columns.T, a.unit, b.unit, out_dtype=torch.bfloat16, use_fast_accum=short_sum
    )


def gradient_unit(like: Tensor) -> Tensor:
    return like.new_full((), 1 / GRADIENT_SCALE, dtype=torch.float32)


def unit_for(x: Tensor) -> Tensor:
    """With which the largest of `x` becomes the largest that FP8 holds."""
    largest = torch.linalg.vector_norm(x, torch.inf).float()
    return (largest / LARGEST_VALUE).clamp(min=torch.finfo(torch.float32).tiny)
