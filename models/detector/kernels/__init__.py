"""Triton kernels. Each replaces plain PyTorch that its caller keeps for other devices.

Callers import a kernel's module only once `available` has said yes, so Triton is not needed elsewhere.
"""

import importlib.util
import os

from torch import Tensor

_INSTALLED = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def available(like: Tensor) -> bool:
    """Whether the kernels can take this tensor: they compute in float32, on a GPU or in the interpreter."""
    return _INSTALLED and (like.is_cuda or _INTERPRETED) and like.element_size() <= 4
