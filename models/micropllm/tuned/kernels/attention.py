"""Causal flash attention on packed QKV."""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from models.micropllm.model import Config
from models.micropllm.tuned.kernels import heads, ring, warps
from models.micropllm.tuned.kernels.heads import Pair
from models.micropllm.tuned.kernels.warps import FIRST, HALF, LOG2_E, ROWS, SECOND


def attend(qkv: Tensor, config: Config) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
    mixed = qkv.new_empty(len(qkv), config.width)
    log_sums = qkv.new_empty(len(qkv) * config.n_heads, dtype=torch.float32)
    heads.launch(_attend, qkv, config, *heads.sources(qkv, ROWS, config), mixed, log_sums)
    return mixed, (qkv, mixed, log_sums)


@gluon.jit
def _attend(
    qkv_0: gl.tensor,
    qkv_1: gl.tensor,
    mixed: gl.tensor,
    log_sums: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
    jobs: int,
) -> None:
    qkv = qkv_0, qkv_1
    own, others = ring.create(qkv, 1), ring.create(qkv + qkv, 3)
    turns = 2 * warps.share(jobs)
    gl.warp_specialize(
        [
            (_compute, (FIRST, own, others, mixed, log_sums, turns, TIME, HEADS, HEAD)),
            (_compute, (SECOND, own, others, mixed, log_sums, turns, TIME, HEADS, HEAD)),
            (_load, (own, others, qkv, turns, TIME, HEADS, HEAD)),
        ],
        warps.WORKER_WARPS,
        warps.WORKER_REGISTERS,
    )


@gluon.jit
def _load(
    own: gl.tuple,
    others: gl.tuple,
    qkv: Pair,
    turns: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    n = 0
    for turn in range(turns):
        head, sequence, start, _ = heads.place(turn, TIME, HEADS)
        ring.fill(own, turn, qkv, heads.corners(qkv, sequence + start, head * HEAD))
        for back in range(0, start + ROWS, ROWS):
            k = heads.corners(qkv, sequence + start - back, (HEADS + head) * HEAD)
            v = heads.corners(qkv, sequence + start - back, (2 * HEADS + head) * HEAD)
            ring.fill(others, n, qkv + qkv, k + v)
            n += 1


@gluon.jit
def _compute(
    GROUP: gl.constexpr,
    own: gl.tuple,
    others: gl.tuple,
    mixed: gl.tensor,
    log_sums: gl.tensor,
    turns: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    """Keys are taken from the diagonal back, so only the first tile needs a mask."""
    SCALE: gl.constexpr = HEAD**-0.5 * LOG2_E
    n = 0
    for turn in range(turns):
        head, sequence, start, statistics = heads.place(turn, TIME, HEADS)
        q = heads.to_registers(heads.half(ring.take(own, turn), GROUP), ROWS)
        scores = warpgroup_mma_wait(0, [heads.start_scores(q, ring.take(others, n)[:2])])
        ring.release(own, turn)
        visible = warps.rows(GROUP * HALF, ROWS)[:, None] >= warps.columns(0, ROWS)[None, :]
        scores = gl.where(visible, scores, -float("inf"))
        top = gl.max(scores, 1) * SCALE
        p = gl.exp2(scores * SCALE - top[:, None])
        total, weights, out = gl.sum(p, 1), p.to(gl.bfloat16), heads.zeros(q)
        for _ in range(start // ROWS):
            next_scores = heads.start_scores(q, ring.take(others, n + 1)[:2])
            mixing = heads.start_mix(weights, ring.peek(others, n)[2:], out)
            scores = warpgroup_mma_wait(2, [next_scores])
            new_top = gl.maximum(top, gl.max(scores, 1) * SCALE)
            p = gl.exp2(scores * SCALE - new_top[:, None])
            shrink = gl.exp2(top - new_top)
            top, total = new_top, total * shrink + gl.sum(p, 1)
            out = heads.scale_rows(warpgroup_mma_wait(0, mixing), shrink)
            ring.release(others, n)
            weights = p.to(gl.bfloat16)
            n += 1
        out = warpgroup_mma_wait(0, heads.start_mix(weights, ring.peek(others, n)[2:], out))
        ring.release(others, n)
        n += 1
        first = start + GROUP * HALF
        gl.store(log_sums + statistics + warps.rows(first, ROWS), top + gl.log2(total))
        corner = mixed + ((sequence + first).to(gl.int64) * HEADS + head) * HEAD
        heads.store(corner, heads.scale_rows(out, 1 / total), HEADS * HEAD)
