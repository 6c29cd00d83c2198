"""Keeps a residual stream, or its gradient, in three bytes a value.

Products read a bf16 copy of it. With the next 8 bits kept apart, that copy also serves as the stream's upper
part, and a kernel that updates both moves four bytes fewer a value than with an fp32 stream.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.model import NORM_EPS
from models.micropllm.tuned import plain


@dataclass
class Split:
    """Its values have 16 significant bits. Whatever updates `rest` puts a new tensor in `copy`."""

    copy: Tensor
    rest: Tensor
    factor: Tensor | None = None
    """If there is one, the two parts are of the stream with its rows multiplied by it."""


Stream = Tensor | Split
"""A tensor is the whole of it, in fp32."""


def parts(stream: Stream) -> tuple[Tensor, Tensor | None]:
    """The `stream` and `copy` for `read`."""
    if isinstance(stream, Split):
        return stream.rest, stream.copy
    return stream, None


@triton.jit
def _bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.float32).to(tl.int32, bitcast=True)


@triton.jit
def joined(copy: tl.tensor, rest: tl.tensor) -> tl.tensor:
    return (_bits(copy) + (rest.to(tl.int32) << 8)).to(tl.float32, bitcast=True)


@triton.jit
def rest_of(values: tl.tensor, copy: tl.tensor) -> tl.tensor:
    rest = (_bits(values) - _bits(copy) + 128) >> 8
    # A value halfway between two of bf16's would wrap round, and the rest of a NaN can be anything.
    return tl.minimum(tl.maximum(rest, -128), 127)


@triton.jit
def read(stream: tl.tensor, copy: tl.tensor | None, at: tl.tensor, exists: tl.tensor) -> tl.tensor:
    values = tl.load(stream + at, exists, other=0)
    if copy is not None:
        values = joined(tl.load(copy + at, exists, other=0), values)
    return values


@triton.jit
def write(stream: tl.tensor, copy: tl.tensor, at: tl.tensor, values: tl.tensor, exists: tl.tensor) -> None:
    rounded = values.to(copy.dtype.element_ty)
    tl.store(copy + at, rounded, exists)
    if stream.dtype.element_ty == tl.int8:
        tl.store(stream + at, rest_of(values, rounded), exists)
    else:
        tl.store(stream + at, values, exists)


@triton.jit
def _embed(
    table: tl.tensor,
    ids: tl.tensor,
    stream: tl.tensor,
    copy: tl.tensor,
    factors: tl.tensor,
    NORMED: tl.constexpr,
    EPS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    at, exists = row * WIDTH + columns, columns < WIDTH
    values = tl.load(table + tl.load(ids + row).to(tl.int64) * WIDTH + columns, exists, other=0)
    factor = tl.rsqrt(tl.sum(values * values) / WIDTH + EPS)
    tl.store(factors + row, factor)
    copied = values * factor if NORMED else values
    if stream.dtype.element_ty == tl.int8:
        write(stream, copy, at, copied, exists)
    else:
        tl.store(stream + at, values, exists)
        tl.store(copy + at, copied, exists)


def embed(
    table: Tensor, ids: Tensor, dtype: torch.dtype, *, normed: bool = True
) -> tuple[Stream, Tensor, Tensor]:
    known = ids.clamp(0, len(table) - 1) == ids
    torch._assert_async(known.all(), f"an input is not an id from 0 to {len(table) - 1}")
    rows, width = len(ids), table.shape[1]
    splits = dtype == torch.bfloat16  # fp16 lacks the range to be an upper part
    stream = table.new_empty(rows, width, dtype=torch.int8 if splits else torch.float32)
    copy, factor = table.new_empty(rows, width, dtype=dtype), table.new_empty(rows)
    block = triton.next_power_of_2(width)
    _embed[(rows,)](table, ids.contiguous(), stream, copy, factor, normed, NORM_EPS, width, block)
    if splits:
        return Split(copy, stream, factor if normed else None), copy, factor
    return stream, copy, factor


def zero_stream(copy: Tensor) -> Stream:
    if copy.dtype != torch.bfloat16:
        return plain.zero_stream(copy)
    return Split(torch.zeros_like(copy), torch.zeros_like(copy, dtype=torch.int8))


@triton.jit
def _add_to_rows(
    table: tl.tensor,
    ids: tl.tensor,
    stream: tl.tensor,
    copy: tl.tensor | None,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    exists = columns < WIDTH
    values = read(stream, copy, row * WIDTH + columns, exists)
    tl.atomic_add(table + tl.load(ids + row).to(tl.int64) * WIDTH + columns, values, exists, sem="relaxed")


def add_to_rows(table: Tensor, ids: Tensor, d_stream: Stream) -> None:
    width = table.shape[1]
    _add_to_rows[(len(ids),)](table, ids.contiguous(), *parts(d_stream), width, triton.next_power_of_2(width))
