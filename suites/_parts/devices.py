"""What a step can ask of the device. Each `no_...` gives the reason to skip, or None."""

from __future__ import annotations

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import stepbench

if TYPE_CHECKING:
    import torch

AUTO_PRECISION = "auto is bf16 on a GPU, fp16 on one before Ampere, and fp32 on a CPU"


def precision(ctx: stepbench.Context[Any]) -> Literal["bf16", "fp16", "fp32"]:
    """`auto` avoids an emulated bf16, as on most CPUs: its time says nothing about the step."""
    from models.runtime.compilers import emulates_bf16

    if ctx.options.precision == "fp8":  # which only some products are in
        return "bf16"
    if ctx.options.precision != "auto":
        return ctx.options.precision
    if ctx.device.type != "cuda":
        return "fp32"
    if emulates_bf16(ctx.device):
        return "fp16"
    return "bf16"


def dtype_of(precision: str) -> torch.dtype:
    import torch

    return {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[precision]


def no_cudnn(ctx: stepbench.Context[Any]) -> str | None:
    if ctx.device.type != "cuda":
        return "cuDNN needs a CUDA device"
    return None


def no_nvjpeg(ctx: stepbench.Context[Any]) -> str | None:
    if ctx.device.type != "cuda":
        return "nvJPEG needs a CUDA device"
    return no_torchvision_decoder()


def no_torchvision_decoder() -> str | None:
    """torchvision 0.29 announced their removal. It is not imported to find out, as that takes seconds."""
    spec = importlib.util.find_spec("torchvision")
    if spec and spec.origin and Path(spec.origin).with_name("io").joinpath("image.py").exists():
        return None
    return "this torchvision has no image decoders (pip install 'torchvision<0.30')"


def no_tf32(ctx: stepbench.Context[Any]) -> str | None:
    import torch

    if ctx.device.type != "cuda" or torch.cuda.get_device_capability(ctx.device) < (8, 0):
        return "TF32 needs a CUDA device, Ampere or later"
    return None


def no_triton(ctx: stepbench.Context[Any]) -> str | None:
    """On a CPU the plain code stands in for the kernels, so nothing is lacking there."""
    from models.runtime.compilers import triton_lacks

    if ctx.device.type != "cuda":
        return None
    lack = triton_lacks(ctx.device)
    if lack:
        return f"its kernels need {lack}"
    return None


def no_compiler(ctx: stepbench.Context[Any], precision: str) -> str | None:
    from models.runtime.compilers import compile_lacks

    lack = compile_lacks(ctx.device, dtype_of(precision))
    if lack:
        return f"torch.compile needs {lack}"
    return None
