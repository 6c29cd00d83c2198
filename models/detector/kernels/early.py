"""Lets a Triton kernel start while the one before it ends, which hides the gap between them.

CUDA calls this programmatic dependent launch. Cards before Hopper launch as usual.
"""

from typing import Any

import triton
import triton.language as tl


@triton.constexpr_function
def _can_start_early() -> bool:
    return not triton.knobs.runtime.interpret and tl.target_info.cuda_capability_geq(9)


def starts_early(kernel: triton.JITFunction) -> Any:
    """The kernel must call `wait_for_turn` before it reads or writes the card's memory."""
    return triton.heuristics({"launch_pdl": lambda _: bool(_can_start_early())})(kernel)


@triton.jit
def wait_for_turn() -> None:
    """Wait until the kernel before has ended, and then let the next one start."""
    if _can_start_early():
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
