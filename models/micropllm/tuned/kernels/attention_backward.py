"""Attention's backward pass: one kernel for the queries' gradient, one for the keys' and values'.

Two kernels repeat two of the five products, but need no atomics and no fp32 buffer, and each can undo RoPE
and write straight into the packed gradient. The first leaves `deltas`, each query's output times its
gradient, for the second.
"""

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait

from models.micropllm.model import Config
from models.micropllm.tuned.kernels import heads, ring, warps
from models.micropllm.tuned.kernels.heads import Pair
from models.micropllm.tuned.kernels.warps import FIRST, HALF, LOG2_E, ROWS, SECOND

STEP = gl.constexpr(64)


def attend_backward(
    d_mixed: Tensor, saved: tuple[Tensor, Tensor, Tensor], factor: Tensor, config: Config
) -> Tensor:
    qkv, mixed, log_sums = saved
    d_qkv, deltas = torch.empty_like(qkv), torch.empty_like(log_sums)
    own = [s for x in (qkv, d_mixed, mixed) for s in heads.sources(x, ROWS, config)]
    others = [s for x in (qkv, d_mixed) for s in heads.sources(x, STEP, config)]
    statistics = [ring.source(x, [STEP]) for x in (log_sums, deltas)]
    heads.launch(_queries, qkv, config, *own, *others[:2], log_sums, deltas, factor, d_qkv)
    heads.launch(_keys, qkv, config, *own[:2], *others, *statistics, factor, d_qkv)
    return d_qkv


@gluon.jit
def _queries(
    q_0: gl.tensor,
    q_1: gl.tensor,
    d_o_0: gl.tensor,
    d_o_1: gl.tensor,
    o_0: gl.tensor,
    o_1: gl.tensor,
    kv_0: gl.tensor,
    kv_1: gl.tensor,
    log_sums: gl.tensor,
    deltas: gl.tensor,
    factors: gl.tensor,
    d_qkv: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
    jobs: int,
) -> None:
    own_sources, other_sources = (q_0, q_1, d_o_0, d_o_1, o_0, o_1), (kv_0, kv_1, kv_0, kv_1)
    own, others = ring.create(own_sources, 1), ring.create(other_sources, 4)
    turns = 2 * warps.share(jobs)
    gl.warp_specialize(
        [
            (
                _compute_queries,
                (FIRST, own, others, log_sums, deltas, factors, d_qkv, turns, TIME, HEADS, HEAD),
            ),
            (
                _compute_queries,
                (SECOND, own, others, log_sums, deltas, factors, d_qkv, turns, TIME, HEADS, HEAD),
            ),
            (_load_for_queries, (own, others, own_sources, other_sources, turns, TIME, HEADS, HEAD)),
        ],
        warps.WORKER_WARPS,
        warps.WORKER_REGISTERS,
    )


@gluon.jit
def _load_for_queries(
    own: gl.tuple,
    others: gl.tuple,
    own_sources: gl.tuple,
    other_sources: gl.tuple,
    turns: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    n = 0
    for turn in range(turns):
        head, sequence, start, _ = heads.place(turn, TIME, HEADS)
        q = heads.corners(own_sources, sequence + start, head * HEAD)
        ring.fill(own, turn, own_sources, q + q + q)
        for key in range(0, start + ROWS, STEP):
            k = heads.corners(other_sources, sequence + key, (HEADS + head) * HEAD)
            v = heads.corners(other_sources, sequence + key, (2 * HEADS + head) * HEAD)
            ring.fill(others, n, other_sources, k + v)
            n += 1


@gluon.jit
def _compute_queries(
    GROUP: gl.constexpr,
    own: gl.tuple,
    others: gl.tuple,
    log_sums: gl.tensor,
    deltas: gl.tensor,
    factors: gl.tensor,
    d_qkv: gl.tensor,
    turns: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    n = 0
    for turn in range(turns):
        head, sequence, start, statistics = heads.place(turn, TIME, HEADS)
        first = start + GROUP * HALF
        factor = gl.load(factors + warps.rows(sequence + first, STEP))
        log_sum = gl.load(log_sums + statistics + warps.rows(first, STEP))
        rows = heads.to_registers(heads.half(ring.take(own, turn), GROUP), STEP)
        q, d_o, o = rows[:2], rows[2:4], rows[4:]
        delta = gl.sum(o[0].to(gl.float32) * d_o[0], 1) + gl.sum(o[1].to(gl.float32) * d_o[1], 1)
        delta = gl.convert_layout(delta, log_sum.type.layout)
        gl.store(deltas + statistics + warps.rows(first, STEP), delta)
        ring.release(own, turn)
        d_q = heads.zeros(q)
        for _ in range(first // STEP):
            d_q = _query_step(others, n, q, d_o, log_sum, delta, d_q, HEAD, DIAGONAL=False)
            n += 1
        d_q = _query_step(others, n, q, d_o, log_sum, delta, d_q, HEAD, DIAGONAL=True)
        n += 1
        if GROUP == FIRST:  # the last keys lie in these queries' future
            ring.take(others, n)
            ring.release(others, n)
            n += 1
        corner = d_qkv + ((sequence + first).to(gl.int64) * 3 * HEADS + head) * HEAD
        d_q = heads.unrotate(heads.scale_rows(d_q, factor * HEAD**-0.5), first, HEAD)
        heads.store(corner, d_q, 3 * HEADS * HEAD)


@gluon.jit
def _query_step(
    others: gl.tuple,
    n: gl.tensor,
    q: Pair,
    d_o: Pair,
    log_sum: gl.tensor,
    delta: gl.tensor,
    d_q: Pair,
    HEAD: gl.constexpr,
    DIAGONAL: gl.constexpr,
) -> Pair:
    tiles = ring.take(others, n)
    k, v = tiles[:2], tiles[2:]
    scores, d_p = heads.start_scores(q, k), heads.start_scores(d_o, v)
    p = gl.exp2(warpgroup_mma_wait(2, [scores]) * (HEAD**-0.5 * LOG2_E) - log_sum[:, None])
    if DIAGONAL:
        p = gl.where(warps.rows(0, STEP)[:, None] >= warps.columns(0, STEP)[None, :], p, 0)
    d_scores = p * (warpgroup_mma_wait(0, [d_p]) - delta[:, None])
    d_q = warpgroup_mma_wait(0, heads.start_mix(d_scores.to(gl.bfloat16), k, d_q))
    ring.release(others, n)
    return d_q


@gluon.jit
def _keys(
    kv_0: gl.tensor,
    kv_1: gl.tensor,
    q_0: gl.tensor,
    q_1: gl.tensor,
    d_o_0: gl.tensor,
    d_o_1: gl.tensor,
    log_sums: gl.tensor,
    deltas: gl.tensor,
    factors: gl.tensor,
    d_qkv: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
    jobs: int,
) -> None:
    own_sources, other_sources = (kv_0, kv_1, kv_0, kv_1), (q_0, q_1, d_o_0, d_o_1, log_sums, deltas)
    own, others = ring.create(own_sources, 2), ring.create(other_sources, 4)
    turns = 2 * warps.share(jobs)
    gl.warp_specialize(
        [
            (_compute_keys, (FIRST, own, others, factors, d_qkv, turns, TIME, HEADS, HEAD)),
            (_compute_keys, (SECOND, own, others, factors, d_qkv, turns, TIME, HEADS, HEAD)),
            (_load_for_keys, (own, others, own_sources, other_sources, turns, TIME, HEADS, HEAD)),
        ],
        warps.WORKER_WARPS,
        warps.WORKER_REGISTERS,
    )


@gluon.jit
def _load_for_keys(
    own: gl.tuple,
    others: gl.tuple,
    own_sources: gl.tuple,
    other_sources: gl.tuple,
    turns: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    n = 0
    for turn in range(turns):
        head, sequence, start, statistics = heads.place(turn, TIME, HEADS)
        k = heads.corners(own_sources, sequence + start, (HEADS + head) * HEAD)
        v = heads.corners(own_sources, sequence + start, (2 * HEADS + head) * HEAD)
        ring.fill(own, turn, own_sources, k + v)
        for query in range(start, TIME, STEP):
            q = heads.corners(other_sources, sequence + query, head * HEAD)
            ring.fill(others, n, other_sources, q + q + ((statistics + query,), (statistics + query,)))
            n += 1


@gluon.jit
def _compute_keys(
    GROUP: gl.constexpr,
    own: gl.tuple,
    others: gl.tuple,
    factors: gl.tensor,
    d_qkv: gl.tensor,
    turns: gl.tensor,
    TIME: gl.constexpr,
    HEADS: gl.constexpr,
    HEAD: gl.constexpr,
) -> None:
    n = 0
    for turn in range(turns):
        head, sequence, start, _statistics = heads.place(turn, TIME, HEADS)
        first = start + GROUP * HALF
        factor = gl.load(factors + warps.rows(sequence + first, STEP))
        rows = heads.half(ring.take(own, turn), GROUP)
        k, v = rows[:2], rows[2:]
        if GROUP == SECOND:  # the first queries lie in these keys' past
            ring.take(others, n)
            ring.release(others, n)
            n += 1
        d_k, d_v = _key_step(others, n, k, v, heads.zeros(k), heads.zeros(v), HEAD, DIAGONAL=True)
        n += 1
        for _ in range(first + STEP, TIME, STEP):
            d_k, d_v = _key_step(others, n, k, v, d_k, d_v, HEAD, DIAGONAL=False)
            n += 1
        ring.release(own, turn)
        corner = d_qkv + ((sequence + first).to(gl.int64) * 3 * HEADS + head) * HEAD
        heads.store(corner + 2 * HEADS * HEAD, heads.scale_rows(d_v, factor), 3 * HEADS * HEAD)
        d_k = heads.unrotate(heads.scale_rows(d_k, factor * HEAD**-0.5), first, HEAD)
        heads.store(corner + HEADS * HEAD, d_k, 3 * HEADS * HEAD)


@gluon.jit
def _key_step(
    others: gl.tuple,
    n: gl.tensor,
    k: Pair,
    v: Pair,
    d_k: Pair,
    d_v: Pair,
    HEAD: gl.constexpr,
    DIAGONAL: gl.constexpr,
) -> tuple[Pair, Pair]:
    """Scores are [keys, queries] here, so that they are the left operand of both sums."""
    BY_QUERY: gl.constexpr = gl.SliceLayout(0, warps.layout(STEP))
    tiles = ring.take(others, n)
    q, d_o = tiles[:2], tiles[2:4]
    scores, d_p = heads.start_scores(k, q), heads.start_scores(v, d_o)
    log_sum, delta = tiles[4].load(BY_QUERY), tiles[5].load(BY_QUERY)
    p = gl.exp2(warpgroup_mma_wait(2, [scores]) * (HEAD**-0.5 * LOG2_E) - log_sum[None, :])
    if DIAGONAL:
        p = gl.where(warps.rows(0, STEP)[:, None] <= warps.columns(0, STEP)[None, :], p, 0)
    d_v = heads.start_mix(p.to(gl.bfloat16), d_o, d_v)
    d_scores = p * (warpgroup_mma_wait(2, [d_p]) - delta[None, :])
    sums = warpgroup_mma_wait(0, heads.start_mix(d_scores.to(gl.bfloat16), q, d_k) + d_v)
    ring.release(others, n)
    return sums[:2], sums[2:]
