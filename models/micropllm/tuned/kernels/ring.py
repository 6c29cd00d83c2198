"""A queue in shared memory: a warp fills its slots through the copy engine, and warpgroups read them.

A ring is a tuple (ready, free, buffers). Both ends count the slots that they have handled, and the n-th
lies at n modulo the ring's length.
"""

import operator
from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from models.micropllm.tuned.kernels.renamed import async_load


def source(tensor: Tensor, tile: Sequence[int | gl.constexpr]) -> TensorDescriptor:
    """Describes an int8, bf16 or fp32 tensor to the copy engine."""
    dtype = {1: gl.int8, 2: gl.bfloat16, 4: gl.float32}[tensor.itemsize]
    shape = [operator.index(size) for size in tile]
    return TensorDescriptor.from_tensor(tensor, shape, gl.NVMMASharedLayout.get_default_for(shape, dtype))


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    row = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(COUNT):
        mbarrier.init(row.index(i), count=ARRIVALS)
    fence_async_shared()
    return row


@gluon.jit
def create(sources: gl.tuple, SLOTS: gl.constexpr, READERS: gl.constexpr = 2) -> gl.tuple:
    """Each slot holds one tile of every source, and is free again when all readers have released it."""
    ready, free = barriers(SLOTS, 1), barriers(SLOTS, READERS)
    return (
        ready,
        free,
        [gl.allocate_shared_memory(s.dtype, _stacked(SLOTS, s.block_shape), s.layout) for s in sources],
    )


@gluon.constexpr_function
def _stacked(slots: int, shape: Sequence[int]) -> list[int]:
    return [slots, *shape]


@gluon.constexpr_function
def _slot_bytes(sources: gl.tuple_type) -> int:
    return sum(s.block_type.nbytes for s in sources.types)


@gluon.jit
def fill(ring: gl.tuple, n: gl.tensor, sources: gl.tuple, corners: gl.tuple) -> None:
    ready, free, buffers = ring
    slot, lap = n % ready.shape[0], n // ready.shape[0]
    mbarrier.wait(free.index(slot), (lap & 1) ^ 1)  # passes at once on the first lap
    mbarrier.expect(ready.index(slot), _slot_bytes(sources.type))
    for i in gl.static_range(len(sources)):
        async_load(sources[i], corners[i], ready.index(slot), buffers[i].index(slot))


@gluon.jit
def take(ring: gl.tuple, n: gl.tensor) -> gl.tuple:
    """Wait for the n-th slot, and return its tiles."""
    ready = ring[0]
    mbarrier.wait(ready.index(n % ready.shape[0]), (n // ready.shape[0]) & 1)
    return peek(ring, n)


@gluon.jit
def peek(ring: gl.tuple, n: gl.tensor) -> gl.tuple:
    """The tiles of a slot that has been taken and not yet released."""
    ready, _, buffers = ring
    return [buffer.index(n % ready.shape[0]) for buffer in buffers]


@gluon.jit
def release(ring: gl.tuple, n: gl.tensor) -> None:
    free = ring[1]
    mbarrier.arrive(free.index(n % free.shape[0]))
