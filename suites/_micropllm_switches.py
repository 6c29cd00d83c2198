"""The switches of MicroPLLM's reference step, as options and for `stepbench recipe`."""

from __future__ import annotations

import importlib.metadata
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

import stepbench
from stepbench import Switch, option

if TYPE_CHECKING:
    import torch

    from models.micropllm.model import Config
    from models.micropllm.training import Trainer

# From 4.0.0b19 on, its forward pass returns more values than torch 2.11 unpacks.
_GET_FLASH4 = "with torch 2.11: pip install flash-attn-4==4.0.0b18 nvidia-cutlass-dsl==4.5.2"


def _switch(default: Any, what: str) -> Any:
    return option(default, f"{what}; for reference only", workload=False)


@dataclass(frozen=True)
class SwitchOptions:
    compile: Literal["off", "default", "cuda_graphs", "max-autotune"] = _switch("off", "torch.compile")
    attention: Literal["auto", "math", "efficient", "flash2", "cudnn", "flash3", "flash4"] = _switch(
        "auto", "the attention kernel"
    )
    norm: Literal["torch", "liger"] = _switch("torch", "whose RMSNorm")
    cross_entropy: Literal["torch", "liger", "liger_fused"] = _switch(
        "torch", "liger_fused includes the head"
    )
    allow_tf32: bool = _switch(False, "TF32 for fp32 matrix products")
    fused_adamw: bool = _switch(False, "fused AdamW")
    checkpointing: bool | None = option(None, "recompute each block; by default in reference", workload=False)


def changed(options: SwitchOptions) -> dict[str, Any]:
    """The switches that are not at their defaults."""
    values = {field: getattr(options, field.name) for field in fields(SwitchOptions)}
    return {field.name: value for field, value in values.items() if value != field.default}


def _no_flash_package(attention: str) -> str | None:
    if attention == "flash3" and stepbench.missing("flash_attn_interface"):
        return "FlashAttention-3 is not installed (build hopper/ of Dao-AILab/flash-attention)"
    if attention == "flash4" and not any(importlib.metadata.distributions(name="flash-attn-4")):
        return f"FlashAttention-4 is not installed ({_GET_FLASH4})"
    return None


def unavailable(ctx: stepbench.Context[Any]) -> str | None:
    o, chosen = ctx.options, changed(ctx.options)
    if ctx.variant != "reference":
        # The other variants never checkpoint, so they do as `checkpointing=false` asks.
        names = [name for name, value in chosen.items() if value]
        return f"-u {names[0]} is a switch of the reference variant alone" if names else None
    if reason := _no_flash_package(o.attention):
        return reason
    liger = o.norm == "liger" or o.cross_entropy != "torch"
    if liger and (reason := stepbench.missing("liger_kernel", "liger-kernel")):
        return reason
    # On a CPU, PyTorch's "flash" backend is a kernel of its own and not FlashAttention.
    gpu_only = {
        f"{o.attention} attention needs": o.attention not in ("auto", "math"),
        "Liger's kernels need": liger,
        "CUDA graphs need": o.compile == "cuda_graphs",
        "TF32 needs": o.allow_tf32,
    }
    if ctx.device.type != "cuda":
        return next((f"{what} a CUDA device" for what, asked in gpu_only.items() if asked), None)
    return no_tf32(ctx) if o.allow_tf32 else None


def no_tf32(ctx: stepbench.Context[Any]) -> str | None:
    import torch

    if ctx.device.type != "cuda" or torch.cuda.get_device_capability(ctx.device) < (8, 0):
        return "TF32 needs a CUDA device, Ampere or later"
    return None


def peak(ctx: stepbench.Context[Any], precision: str) -> str:
    """Which of the card's rates the matrix products run at."""
    return "tf32" if precision == "fp32" and ctx.options.allow_tf32 else precision


def trainer(ctx: stepbench.Context[Any], config: Config, dtype: torch.dtype) -> Trainer:
    from models.micropllm.switchable import Speedups, Switchable, Unsupported

    try:
        return Switchable(config, ctx.device, dtype, ctx.mark, Speedups(**changed(ctx.options)))
    except Unsupported as error:
        advice = f" ({_GET_FLASH4})" if ctx.options.attention == "flash4" else ""
        raise stepbench.Skip(f"{error}{advice}") from error


def _attention(kernel: str, claim: str = "2-3x on attention, 30% less memory") -> Switch:
    note = "the claim is over math attention; left alone, PyTorch already picks a fused kernel"
    return Switch(f"attention_{kernel}", {"attention": kernel}, needs=["bf16"], claim=claim, note=note)


SWITCHES = [
    Switch("bf16", {"precision": "bf16"}, off={"precision": "fp32"}, claim="2x, half the memory"),
    Switch("tf32", {"allow_tf32": True}, claim="2x", note="acts only on products that run in fp32"),
    Switch("compile", {"compile": "default"}, claim="1.5-2x"),
    Switch("compile_cuda_graphs", {"compile": "cuda_graphs"}, claim="1.5-2x", note='mode="reduce-overhead"'),
    Switch("compile_max_autotune", {"compile": "max-autotune"}, claim="1.5-2x", opt_in=True),
    _attention("math", claim=""),
    *map(_attention, ("efficient", "flash2", "cudnn", "flash3", "flash4")),
    Switch("liger_rms_norm", {"norm": "liger"}, claim="20%"),
    Switch("liger_cross_entropy", {"cross_entropy": "liger"}, claim="20%"),
    Switch("liger_fused_linear_cross_entropy", {"cross_entropy": "liger_fused"}, claim="20%"),
    Switch(
        "fused_adamw",
        {"fused_adamw": True},
        claim="5% of the optimiser step",
        note="the measured gain is of the whole step",
    ),
    Switch(
        "checkpointing",
        {"checkpointing": True},
        off={"checkpointing": False},
        claim="saves memory",
        for_memory=True,
    ),
]
