"""Blends many tensors into one buffer of their averages, in one launch that reads each where it lies."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 2048


@triton.jit
def _move_averages(
    averages: tl.tensor, pieces: tl.tensor, keep: tl.tensor, take: tl.tensor,
    SHARES_ARE_TENSORS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    piece = pieces + 3 * tl.program_id(0)
    index = tl.arange(0, BLOCK)
    current = tl.load(piece).to(tl.pointer_type(tl.float32)) + index
    average = averages + tl.load(piece + 1) + index
    inside = index < tl.load(piece + 2)
    if SHARES_ARE_TENSORS:
        keep, take = tl.load(keep), tl.load(take)
    tl.store(average, tl.load(average, inside) * keep + tl.load(current, inside) * take, inside)


def table_of_pieces(currents: Sequence[Tensor], homes: Sequence[Tensor]) -> Tensor:
    """For dense fp32 tensors, a row for each block: its address, its place in the buffer, and its length."""
    rows = []
    for current, home in zip(currents, homes, strict=True):
        for start in range(0, current.numel(), BLOCK):
            address = current.data_ptr() + start * current.element_size()
            rows.append((address, home.storage_offset() + start, min(current.numel() - start, BLOCK)))
    return torch.tensor(rows, dtype=torch.int64, device=homes[0].device)


def blend(averages: Tensor, pieces: Tensor, keep: float | Tensor, take: float | Tensor) -> None:
    # A fused multiply-add rounds once where the loop rounds twice.
    _move_averages[(len(pieces),)](
        averages, pieces, keep, take, isinstance(keep, Tensor), BLOCK, enable_fp_fusion=False
    )
