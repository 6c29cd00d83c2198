"""Casts all the weights that autocast would, in a few launches each way instead of two for each weight."""

import functools
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from models.detector.aside import Aside


def _converted(tensors: Sequence[Tensor], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    torch._foreach_copy_(copies, tuple(tensors))
    return copies


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, aside: Aside, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype, ctx.aside = weights[0].dtype, aside
        ctx.set_materialize_grads(False)
        return _converted(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *through_autograd: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients = ctx.aside.collect(through_autograd)
        converted = iter(_converted([gradient for gradient in gradients if gradient is not None], ctx.dtype))
        return None, None, *(None if gradient is None else next(converted) for gradient in gradients)


def _call_with_copies(dtype: torch.dtype, two_streams: bool, part: nn.Module, *inputs: object) -> Any:
    weights = {
        name: parameter
        for prefix, module in part.named_modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
        for name, parameter in module.named_parameters(prefix)
    }
    aside = Aside(next(part.parameters()).device)
    copies = _CastAll.apply(dtype, aside, *weights.values())
    # Backward never reaches the cast of frozen weights, so nothing would wait for the second stream.
    takes_aside = two_streams and copies[0].requires_grad
    with aside.taking(copies) if takes_aside else nullcontext():
        return torch.func.functional_call(
            part, dict(zip(weights, copies, strict=True)), inputs, tie_weights=False
        )


class CastOnce(nn.Module):
    """Under autocast, calls the detector with copies of its convolutions' and linear layers' parameters.

    Each part's are made just before it runs, so its gradients are there as soon as its backward pass ends.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.two_streams = False
        """Whether those gradients are taken `Aside`. That costs the host time, so it pays only in a graph."""

    def forward(self, images: Tensor, *rest: object) -> Any:
        if not torch.is_autocast_enabled(images.device.type):
            return self.model(images, *rest)
        dtype = torch.get_autocast_dtype(images.device.type)
        return self.model(images, *rest, call=functools.partial(_call_with_copies, dtype, self.two_streams))
