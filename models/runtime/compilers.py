"""Whether Triton and `torch.compile` can run here.

Each `..._lacks` gives None, or words that complete the sentence "It needs ...".
"""

import importlib.util
import os
import shutil
import traceback

import torch

TRITON_RELEASE = "3.6"
"""The release on which code that uses Gluon or Triton's internals has run, as both keep changing."""


def triton_lacks(device: torch.device) -> str | None:
    """What is missing to run a Triton kernel on `device`."""
    if importlib.util.find_spec("triton") is None:
        return "Triton, which is not installed (pip install triton)"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return "a CUDA device"
    if torch.cuda.get_device_capability(device) < (7, 0):
        return "a GPU of compute capability 7.0 or later"
    return launcher_lacks()


def launcher_lacks() -> str | None:
    """Triton builds each kernel's launcher with a C compiler, which it looks for in this order."""
    compilers = ["gcc", "clang"]
    if "CC" in os.environ:
        compilers = [os.environ["CC"]]
    if any(shutil.which(compiler) for compiler in compilers):
        return None
    return f"a C compiler, and {compilers[0]} was not found (install it or set CC)"


def emulates_bf16(device: torch.device) -> bool:
    """Whether it is a card before Ampere, such as a T4. `torch.cuda.is_bf16_supported` says yes to those."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def compile_lacks(device: torch.device, dtype: torch.dtype = torch.float32) -> str | None:
    """What is missing for `torch.compile`, which writes Triton for a GPU and C++ for a CPU."""
    if dtype == torch.bfloat16 and emulates_bf16(device):
        return "fp16 or fp32 on this card, which only emulates bf16"
    if device.type == "cuda":
        return triton_lacks(device)
    compiler = os.environ.get("CXX", "g++")
    if shutil.which(compiler):
        return None
    return f"a C++ compiler, and {compiler} was not found (install it or set CXX)"


def is_known_triton_release() -> bool:
    """Whether the installed Triton is `TRITON_RELEASE`."""
    import triton

    return triton.__version__.startswith(f"{TRITON_RELEASE}.")


def is_compile_error(error: BaseException) -> bool:
    """Whether Triton could not build or load a kernel. Some such errors have no type of their own."""
    builders = ("triton.compiler.", "triton.runtime.build")
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_globals.get("__name__", "").startswith(builders) for frame in frames)
