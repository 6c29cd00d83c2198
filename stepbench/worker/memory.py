"""How much memory the process holds: at its peak, and now."""

import ctypes
import gc
import resource
import sys
from collections import Counter
from pathlib import Path

import torch

_STATUS = Path("/proc/self/status")
_PYTHON_BLOCK_BYTES = 32  # a float or a small tuple; larger objects come from malloc


class _MallocInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in (
            "arena", "ordblks", "smblks", "hblks", "hblkhd",
            "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost",
        )
    ]  # fmt: skip


def _status_bytes(name: str) -> int:
    fields = dict(line.partition(":")[::2] for line in _STATUS.read_text().splitlines())
    return 1024 * int(fields.get(name, "0").split()[0])


def _peak_resident() -> int:
    if sys.platform == "linux":  # ru_maxrss starts from the parent's peak
        return _status_bytes("VmHWM")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def peaks(device: torch.device) -> dict[str, int]:
    """Since the worker started: a CUDA graph allocates at capture, and not at replay."""
    if device.type == "cuda":
        return {
            "peak": torch.cuda.max_memory_allocated(device),
            "reserved": torch.cuda.max_memory_reserved(device),
        }
    return {"peak": _peak_resident()}


def _host_bytes() -> int:
    """The resident size hides a leak for as long as it fills freed memory, so ask the allocators."""
    ask_malloc = getattr(ctypes.CDLL(None), "mallinfo2", None)  # glibc 2.33
    if ask_malloc is None:
        return _peak_resident()
    ask_malloc.restype = _MallocInfo
    info = ask_malloc()
    python = sys.getallocatedblocks() * _PYTHON_BLOCK_BYTES
    # A loader's workers hand their batches over in shared memory.
    return info.uordblks + info.hblkhd + python + _status_bytes("RssShmem")


def _card_bytes(device: torch.device) -> int:
    """A large tensor may get a block with up to 1 MB to spare, and which block it gets varies by step."""
    counters = Counter(torch.cuda.memory_stats(device))  # empty until the card is used
    spare = counters["active_bytes.large_pool.current"] - counters["requested_bytes.large_pool.current"]
    return counters["allocated_bytes.all.current"] - spare


def in_use(device: torch.device) -> dict[str, int]:
    """Bytes on the `host` and the `card`. Garbage counts only if nothing is going to collect it."""
    if gc.isenabled():
        gc.collect()
    found = {"host": _host_bytes()}
    if device.type == "cuda":
        found["card"] = _card_bytes(device)
    return found
