"""Muon for many matrices of few shapes."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class BatchedMuon(torch.optim.Muon):
    """`torch.optim.Muon`, with its settings and its state, taking all matrices of one shape together.

    PyTorch's launches about 25 small kernels for each matrix, and this one as many for each shape. `lr` may
    be a tensor on the device.
    """

    found_inf: Tensor | None = None
    """While this holds 1, a step changes nothing. Fused AdamW has the same."""

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if closure is not None:
            raise ValueError("BatchedMuon takes no closure")
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    by_shape[parameter.shape].append(parameter)
            for parameters in by_shape.values():
                self._update(parameters, group)

    def _update(self, parameters: list[Any], group: dict[str, Any]) -> None:
        for parameter in parameters:
            if "momentum_buffer" not in self.state[parameter]:
                self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        momenta = [self.state[parameter]["momentum_buffer"] for parameter in parameters]
        gradients = torch.stack([parameter.grad for parameter in parameters])
        old = torch.stack(momenta)
        new = old.lerp(gradients, 1 - group["momentum"])
        direction = gradients.lerp(new, group["momentum"]) if group["nesterov"] else new
        # A foreach call is one launch only where the types and the strides agree.
        updates = _orthogonalise(direction.bfloat16(), group)
        updates = updates.to(old.dtype, memory_format=torch.contiguous_format)
        rate = group["lr"]
        if self.found_inf is not None:
            finite = self.found_inf == 0
            new, updates, rate = new.where(finite, old), updates.where(finite, 0), rate * finite
        gain = _gain(*parameters[0].shape, adjustment=group["adjust_lr_fn"])
        torch._foreach_copy_(momenta, new.unbind())
        torch._foreach_mul_(parameters, 1 - rate * group["weight_decay"])
        torch._foreach_add_(parameters, updates.mul_(-rate * gain).unbind())


def _orthogonalise(x: Tensor, group: dict[str, Any]) -> Tensor:
    """The Newton-Schulz iteration on [matrices, rows, columns]."""
    if x.shape[1] > x.shape[2]:
        return _orthogonalise(x.mT, group).mT  # whose Gram matrix is the smaller
    a, b, c = group["ns_coefficients"]
    x = x / torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp(min=group["eps"])
    for _ in range(group["ns_steps"]):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _gain(rows: int, columns: int, *, adjustment: str | None) -> float:
    if adjustment == "match_rms_adamw":
        return 0.2 * math.sqrt(max(rows, columns))
    if adjustment in (None, "original"):
        return math.sqrt(max(1, rows / columns))
    raise ValueError(f"BatchedMuon does not know adjust_lr_fn={adjustment!r}")
