"""The speed-ups that change a model, or how it is called."""

import functools
import importlib.util
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint

from stepbench.core.speed_ups import SpeedUps

Call = Callable[..., Any]

_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "efficient": SDPBackend.EFFICIENT_ATTENTION}


def device_of(model: nn.Module) -> torch.device:
    return next(model.parameters()).device


def transformers_model(model: nn.Module) -> Any:
    """The outermost one in `model`, if there is any. Asking the class would import the library."""
    return next(
        (part for part in model.modules() if hasattr(type(part), "gradient_checkpointing_enable")), None
    )


def liger_lacks(model: nn.Module) -> str | None:
    inner = transformers_model(model)
    if inner is None:
        return "it is no transformers model"
    if device_of(model).type != "cuda":
        return "needs a GPU"
    if importlib.util.find_spec("liger_kernel") is None:
        return "pip install liger-kernel"
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN

    if inner.config.model_type not in MODEL_TYPE_TO_APPLY_LIGER_FN:
        return f"Liger has no kernels for {inner.config.model_type}"
    return None


def stack_of_blocks(model: nn.Module) -> tuple[str, nn.Module] | None:
    """The largest run of like layers, and its name. Recomputing a batch norm would update it twice."""
    stacks = []
    for name, part in model.named_modules():
        if not isinstance(part, nn.ModuleList | nn.Sequential) or len(part) < 2:
            continue
        are_alike = len({type(block) for block in part}) == 1
        if are_alike and not any(
            isinstance(inner, nn.modules.batchnorm._NormBase) for inner in part.modules()
        ):
            stacks.append((name, part))
    return max(stacks, key=lambda stack: sum(map(torch.numel, stack[1].parameters())), default=None)


def _checkpoint(model: nn.Module) -> None:
    inner = transformers_model(model)
    if inner is not None and inner.supports_gradient_checkpointing:
        inner.gradient_checkpointing_enable({"use_reentrant": False})
        return
    found = stack_of_blocks(model)
    if found is None:
        raise ValueError("checkpointing needs a stack of like layers with no batch norm")
    for block in found[1].children():
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)


def _in_autocast(call: Call, device: torch.device, dtype: torch.dtype) -> Call:
    """Outputs go back to fp32, as under Accelerate, since the loss may be worked out after the call."""

    def widened(tensor: Tensor) -> Tensor:
        return tensor.float() if tensor.dtype == dtype else tensor

    def autocast(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, dtype):
            return tree_map_only(Tensor, widened, call(*args, **kwargs))

    return autocast


def _with_attention(call: Call, backend: SDPBackend) -> Call:
    def with_attention(*args: Any, **kwargs: Any) -> Any:
        with sdpa_kernel(backend):
            return call(*args, **kwargs)

    return with_attention


def own_call(model: nn.Module) -> Call:
    return model._compiled_call_impl or model._call_impl


def replace_call(model: nn.Module, call: Call) -> None:
    """As `Module.compile` does. Unlike a new `forward`, this is left out of copies and checkpoints."""
    model._compiled_call_impl = call


def has_torchs_forward(model: nn.Module) -> bool:
    """torch.compile starts in no frame of torch's own, such as `nn.Sequential`'s."""
    from torch._dynamo import trace_rules

    return inspect.ismethod(model.forward) and trace_rules.check(model.forward)


def _compiled(model: nn.Module, mode: str) -> Call:
    """What `torch.compile(model)` would run."""
    from torch._dynamo.external_utils import wrap_inline

    call = own_call(model)
    if has_torchs_forward(model):
        call = wrap_inline(call)
    return torch.compile(call, mode=mode)


def adapt(model: nn.Module, chosen: SpeedUps) -> None:
    if chosen.sdpa:
        transformers_model(model).set_attn_implementation("sdpa")
    if chosen.liger:
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(model=transformers_model(model))
    if chosen.checkpointing:
        _checkpoint(model)
    if chosen.channels_last:
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    if chosen.compile:
        replace_call(model, _compiled(model, chosen.compile))
    if chosen.attention:
        replace_call(model, _with_attention(own_call(model), _BACKENDS[chosen.attention]))
    if chosen.precision:
        replace_call(model, _in_autocast(own_call(model), device_of(model), _TYPES[chosen.precision]))
