"""PyTorch's attention on packed QKV, with RoPE as one pass each way."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from models.micropllm.model import Config, rope_angles
from models.micropllm.tuned.portable.tiles import covering, tuned

Saved = tuple[Sequence[Tensor], Tensor]


@triton.jit
def _turned(x: tl.tensor, cos: tl.tensor, sin: tl.tensor) -> tl.tensor:
    a, b = x.to(tl.float32).reshape(x.shape[0], x.shape[1] // 2, 2).split()
    return tl.join(a * cos - b * sin, a * sin + b * cos).reshape(x.shape[0], x.shape[1])


@tuned([(8, 4), (16, 4), (32, 8)], ["count", "HEAD", "DIRECTION"], overwrites=["packed"])
@triton.jit
def _rotate_and_pack(
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor | None,
    packed: tl.tensor,
    turns: tl.tensor,
    count: int,
    sequence_stride: int,
    head_stride: int,
    time_stride: int,
    TIME: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD: tl.constexpr,
    BLOCK: tl.constexpr,
    DIRECTION: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row of the tile is one head of one token."""
    # Last rows first: those are what the kernel before has left in the cache.
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * TILE + tl.arange(0, TILE)[:, None]
    channels = tl.arange(0, BLOCK)[None, :]
    exists = (rows < count) & (channels < HEAD)
    head, token = rows % HEADS, (rows // HEADS).to(tl.int64)
    time = token % TIME
    source = token // TIME * sequence_stride + head * head_stride + time * time_stride + channels
    target = packed + (token * 3 * HEADS + head) * HEAD + channels
    cos, sin = tl.load(turns + time * HEAD + channels, exists).reshape(TILE, BLOCK // 2, 2).split()
    queries, keys = tl.load(q + source, exists), tl.load(k + source, exists)
    if v is not None:
        tl.store(target + 2 * HEADS * HEAD, tl.load(v + source, exists), exists)
    tl.store(target, _turned(queries, cos, DIRECTION * sin), exists)
    tl.store(target + HEADS * HEAD, _turned(keys, cos, DIRECTION * sin), exists)


@functools.cache
def _turns(context: int, head_size: int, device: torch.device) -> Tensor:
    """For each position and pair of channels, a cosine and a sine."""
    return torch.stack(rope_angles(torch.arange(context, device=device), head_size), -1)


def _rotate(q: Tensor, k: Tensor, v: Tensor | None, packed: Tensor, direction: int) -> None:
    """The sources are [sequences, heads, time, head size], all with the same strides."""
    sequences, heads, time, head_size = q.shape
    count = sequences * time * heads
    _rotate_and_pack[covering(count)](
        q, k, v, packed, _turns(time, head_size, q.device), count, *q.stride()[:3],
        time, heads, head_size, triton.next_power_of_2(head_size), direction,
    )  # fmt: skip


def _unpacked(qkv: Tensor, config: Config) -> Sequence[Tensor]:
    return qkv.view(-1, config.context, 3, config.n_heads, config.head_size).permute(2, 0, 3, 1, 4).unbind()


def project_qkv(x: Tensor, factor: Tensor, weight: Tensor, config: Config) -> Tensor:
    qkv = x @ weight.T
    q, k, _ = _unpacked(qkv, config)
    _rotate(q, k, None, qkv, direction=1)
    return qkv


def attend(qkv: Tensor, config: Config) -> tuple[Tensor, Saved]:
    q, k, v = (part.detach().requires_grad_() for part in _unpacked(qkv, config))
    with torch.enable_grad():
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(len(qkv), -1)
    return mixed.detach(), ((q, k, v), mixed)


def attend_backward(d_mixed: Tensor, saved: Saved, factor: Tensor, config: Config) -> Tensor:
    inputs, mixed = saved
    gradients = torch.autograd.grad(mixed, inputs, d_mixed)
    if len({d.stride() for d in gradients}) > 1 or gradients[0].stride(3) != 1:
        gradients = tuple(d.contiguous() for d in gradients)
    d_q, d_k, d_v = gradients
    d_qkv = d_mixed.new_empty(len(d_mixed), 3 * config.width)
    _rotate(d_q, d_k, d_v, d_qkv, direction=-1)
    return d_qkv
