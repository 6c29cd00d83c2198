"""A queue in shared memory: one warp fills its slots through the copy engine, and two warpgroups read them.

A ring is a tuple (ready, free, buffers). Both ends count the slots that they have handled, and the n-th
lies at n modulo the ring's length.
"""

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

READERS = gl.constexpr(2)


def source(tensor: Tensor, tile: Sequence[int]) -> TensorDescriptor:
    """Describes a bf16 or fp32 tensor to the copy engine."""
    dtype = gl.float32 if tensor.itemsize == 4 else gl.bfloat16
    return TensorDescriptor.from_tensor(tensor, list(tile), gl.NVMMASharedLayout.get_default_for(tile, dtype))


@gluon.jit
def create(sources: gl.tuple, SLOTS: gl.constexpr) -> gl.tuple:
    """Each slot holds one tile of every source."""
    ready = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SLOTS, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(SLOTS):
        mbarrier.init(ready.index(slot), count=1)
        mbarrier.init(free.index(slot), count=READERS)
    fence_async_shared()
    return ready, free, [gl.allocate_shared_memory(s.dtype, _stacked(SLOTS, s.block_shape), s.layout) for s in sources]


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
        tma.async_copy_global_to_shared(sources[i], corners[i], ready.index(slot), buffers[i].index(slot))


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
