"""Self-attention among tokens in groups. Each sees its own group, and the group that all may see.

PyTorch's kernels take that as a mask with a value for each pair, which is more to read than the keys are.
The backward pass is a kernel for the queries and one for the keys, so nothing is added atomically.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from models.detector.config import ORDINARY
from models.detector.kernels.early import starts_early, wait_for_turn

# A program has `OWN` tokens, and goes through all the others `STEP` at a time.
OWN, STEP = 128, 32

_SEEN_BY_ALL = tl.constexpr(ORDINARY)
_LOG2_E = tl.constexpr(math.log2(math.e))
# Finite, as a query may see no key in its first tiles, and a power of two, so that products are exact.
_FAR = tl.constexpr(2.0**100)


@triton.jit
def _places(
    token: tl.tensor, SLOTS: tl.constexpr, COUNT: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tensor:
    """Of this program's head and image, in the first slot of [images, COUNT, SLOTS, HEADS, SIZE]."""
    row = tl.program_id(2) * COUNT + token[:, None]
    return (row * SLOTS * HEADS + tl.program_id(1)) * SIZE + tl.arange(0, SIZE)[None, :]


@triton.jit
def _read(
    x: tl.tensor, token: tl.tensor, SLOTS: tl.constexpr, COUNT: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    return tl.load(x + _places(token, SLOTS, COUNT, HEADS, SIZE), token[:, None] < COUNT, 0.0)


@triton.jit
def _statistics(token: tl.tensor, HEADS: tl.constexpr, OWN: tl.constexpr) -> tl.tensor:
    """Places in [images, HEADS, tokens]. These and the groups are padded, as masks would slow the loops."""
    return (tl.program_id(2) * HEADS + tl.program_id(1)) * tl.num_programs(0) * OWN + token


@triton.jit
def _scores(
    rows: tl.tensor, columns: tl.tensor, query_group: tl.tensor, key_group: tl.tensor, SCALE: tl.constexpr
) -> tl.tensor:
    """As powers of two. The rows may be the queries or the keys."""
    # Two multiply-adds a pair. Comparing the groups takes three times as many instructions.
    step = tl.where(key_group == _SEEN_BY_ALL, 0.0, _FAR)
    apart = key_group * step - query_group * step
    return tl.dot(rows, columns.T, input_precision="ieee") * (SCALE * _LOG2_E) - tl.abs(apart)


@starts_early
@triton.jit
def _attend(
    query_key: tl.tensor, value: tl.tensor, groups: tl.tensor, mixed: tl.tensor, log_sums: tl.tensor,
    COUNT: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    query = tl.program_id(0) * OWN + tl.arange(0, OWN)
    q = _read(query_key, query, 2, COUNT, HEADS, SIZE)
    query_group = tl.load(groups + query)[:, None]
    highest = tl.full((OWN,), -_FAR, tl.float32)
    total = tl.zeros((OWN,), tl.float32)
    result = tl.zeros((OWN, SIZE), tl.float32)
    for start in range(0, COUNT, STEP):
        key = start + tl.arange(0, STEP)
        k = _read(query_key + HEADS * SIZE, key, 2, COUNT, HEADS, SIZE)
        v = _read(value, key, 1, COUNT, HEADS, SIZE)
        scores = _scores(q, k, query_group, tl.load(groups + key)[None, :], SCALE)
        higher = tl.maximum(highest, tl.max(scores, 1))
        powers, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(highest - higher)
        total = total * shrink + tl.sum(powers, 1)
        result = tl.dot(powers.to(v.dtype), v, result * shrink[:, None], input_precision="ieee")
        highest = higher
    tl.store(mixed + _places(query, 1, COUNT, HEADS, SIZE), result / total[:, None], query[:, None] < COUNT)
    tl.store(log_sums + _statistics(query, HEADS, OWN), highest + tl.log2(total))


@starts_early
@triton.jit
def _query_gradient(
    query_key: tl.tensor, value: tl.tensor, groups: tl.tensor, mixed: tl.tensor, log_sums: tl.tensor,
    d_mixed: tl.tensor, means: tl.tensor, d_query_key: tl.tensor, COUNT: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Also fills `means`: for each query, the weighted mean of its probabilities' gradients."""
    wait_for_turn()
    query = tl.program_id(0) * OWN + tl.arange(0, OWN)
    q = _read(query_key, query, 2, COUNT, HEADS, SIZE)
    query_group = tl.load(groups + query)[:, None]
    incoming = _read(d_mixed, query, 1, COUNT, HEADS, SIZE)
    mean = tl.sum(incoming.to(tl.float32) * _read(mixed, query, 1, COUNT, HEADS, SIZE).to(tl.float32), 1)
    tl.store(means + _statistics(query, HEADS, OWN), mean)
    log_sum = tl.load(log_sums + _statistics(query, HEADS, OWN))
    d_q = tl.zeros((OWN, SIZE), tl.float32)
    for start in range(0, COUNT, STEP):
        key = start + tl.arange(0, STEP)
        k = _read(query_key + HEADS * SIZE, key, 2, COUNT, HEADS, SIZE)
        v = _read(value, key, 1, COUNT, HEADS, SIZE)
        scores = _scores(q, k, query_group, tl.load(groups + key)[None, :], SCALE)
        d_p = tl.dot(incoming, v.T, input_precision="ieee")
        d_scores = tl.exp2(scores - log_sum[:, None]) * (d_p - mean[:, None])
        d_q = tl.dot(d_scores.to(k.dtype), k, d_q, input_precision="ieee")
    tl.store(d_query_key + _places(query, 2, COUNT, HEADS, SIZE), d_q * SCALE, query[:, None] < COUNT)


@starts_early
@triton.jit
def _key_gradient(
    query_key: tl.tensor, value: tl.tensor, groups: tl.tensor, log_sums: tl.tensor, d_mixed: tl.tensor,
    means: tl.tensor, d_query_key: tl.tensor, d_value: tl.tensor, COUNT: tl.constexpr, HEADS: tl.constexpr,
    SIZE: tl.constexpr, SCALE: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    wait_for_turn()
    key = tl.program_id(0) * OWN + tl.arange(0, OWN)
    k = _read(query_key + HEADS * SIZE, key, 2, COUNT, HEADS, SIZE)
    v = _read(value, key, 1, COUNT, HEADS, SIZE)
    key_group = tl.load(groups + key)[:, None]
    d_k = tl.zeros((OWN, SIZE), tl.float32)
    d_v = tl.zeros((OWN, SIZE), tl.float32)
    for start in range(0, COUNT, STEP):
        query = start + tl.arange(0, STEP)
        q = _read(query_key, query, 2, COUNT, HEADS, SIZE)
        incoming = _read(d_mixed, query, 1, COUNT, HEADS, SIZE)
        log_sum = tl.load(log_sums + _statistics(query, HEADS, OWN))
        mean = tl.load(means + _statistics(query, HEADS, OWN))
        scores = _scores(k, q, tl.load(groups + query)[None, :], key_group, SCALE)
        d_p = tl.dot(v, incoming.T, input_precision="ieee")
        p = tl.exp2(scores - log_sum[None, :])
        d_v = tl.dot(p.to(q.dtype), incoming, d_v, input_precision="ieee")
        d_k = tl.dot((p * (d_p - mean[None, :])).to(q.dtype), q, d_k, input_precision="ieee")
    exists = key[:, None] < COUNT
    tl.store(d_query_key + HEADS * SIZE + _places(key, 2, COUNT, HEADS, SIZE), d_k * SCALE, exists)
    tl.store(d_value + _places(key, 1, COUNT, HEADS, SIZE), d_v, exists)


def _launch(kernel: Any, query_key: Tensor, value: Tensor, groups: Tensor, *tensors: Tensor) -> None:
    images, count, heads, size = value.shape
    grid = len(groups) // OWN, heads, images
    kernel[grid](query_key, value, groups, *tensors, count, heads, size, size**-0.5, OWN, STEP)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query_key: Tensor, value: Tensor, groups: Tensor) -> Tensor:
        images, _, heads, _ = value.shape
        mixed, log_sums = torch.empty_like(value), groups.new_empty(images, heads, len(groups))
        _launch(_attend, query_key, value, groups, mixed, log_sums)
        ctx.save_for_backward(query_key, value, groups, mixed, log_sums)
        return mixed

    @staticmethod
    def backward(ctx: Any, d_mixed: Tensor) -> tuple[Tensor, Tensor, None]:
        query_key, value, groups, mixed, log_sums = ctx.saved_tensors
        d_query_key, d_value = torch.empty_like(query_key), torch.empty_like(value)
        shared = log_sums, d_mixed.contiguous(), torch.empty_like(log_sums), d_query_key
        _launch(_query_gradient, query_key, value, groups, mixed, *shared)
        _launch(_key_gradient, query_key, value, groups, *shared, d_value)
        return d_query_key, d_value, None


def fused_attention(query_key: Tensor, value: Tensor, groups: Tensor) -> Tensor:
    """`value` is [images, tokens, heads, size], and `query_key` has an axis of two before the heads."""
    # The padding is a group that no token is in.
    padded = F.pad(groups.float(), (0, -len(groups) % OWN), value=ORDINARY - 1)
    return _Attend.apply(query_key.contiguous(), value.contiguous(), padded)
