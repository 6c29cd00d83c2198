"""Casts all the weights that autocast would, in a few launches each way instead of two for each weight."""

import functools
from typing import Any

import torch
from torch import Tensor, nn


def _converted(tensors: tuple[Tensor, ...], dtype: torch.dtype) -> tuple[Tensor, ...]:
    copies = tuple(torch.empty_like(tensor, dtype=dtype) for tensor in tensors)
    torch._foreach_copy_(copies, tensors)
    return copies


class _CastAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.dtype = weights[0].dtype
        return _converted(weights, dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_converted(gradients, ctx.dtype)


def _call_with_copies(dtype: torch.dtype, part: nn.Module, *inputs: object) -> Any:
    weights = {
        name: parameter
        for prefix, module in part.named_modules()
        if isinstance(module, nn.Conv2d | nn.Linear)
        for name, parameter in module.named_parameters(prefix)
    }
    copies = _CastAll.apply(dtype, *weights.values())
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

    def forward(self, images: Tensor, *rest: object) -> Any:
        if not torch.is_autocast_enabled(images.device.type):
            return self.model(images, *rest)
        dtype = torch.get_autocast_dtype(images.device.type)
        return self.model(images, *rest, call=functools.partial(_call_with_copies, dtype))
