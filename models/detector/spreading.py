"""Clips and updates shares of the parameters side by side, each on a stream of its own.

PyTorch gives a launch a few dozen tensors. The detector's are so small that one leaves most of a card idle.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

SHARES = 8

Result = TypeVar("Result")


@functools.cache
def _streams(device: torch.device) -> list[torch.cuda.Stream]:
    return [torch.cuda.Stream(device) for _ in range(SHARES)]


def _by_shares(work: Callable[..., Result], *lists: Sequence[Tensor]) -> list[Result]:
    """Calls `work` with the same share of each list. What follows waits for all of the calls."""
    shares = [[each[start::SHARES] for each in lists] for start in range(min(SHARES, len(lists[0])))]
    if not shares or not lists[0][0].is_cuda:
        return [work(*share) for share in shares]
    device = lists[0][0].device
    main, streams = torch.cuda.current_stream(device), _streams(device)[: len(shares)]
    for stream in streams:
        stream.wait_stream(main)
    results = []
    for stream, share in zip(streams, shares, strict=True):
        with torch.cuda.stream(stream):
            results.append(work(*share))
    for stream in streams:
        main.wait_stream(stream)
    return results


def clip_gradients(parameters: Sequence[Tensor], max_norm: float) -> None:
    """What `clip_grad_norm_` does."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    norm = nn.utils.get_total_norm(_by_shares(nn.utils.get_total_norm, gradients))
    _by_shares(lambda share: nn.utils.clip_grads_with_norm_(share, max_norm, norm), parameters)


class SpreadAdamW(torch.optim.AdamW):
    """Gives the same bits, as each share goes through PyTorch's own update."""

    def step(self, closure: Callable[[], float] | None = None) -> Any:
        loss = closure and closure()
        self._update()
        return loss

    @torch.no_grad()
    def _update(self) -> None:
        # A scaler sets these for the time of its call.
        scaling = {name: getattr(self, name, None) for name in ("grad_scale", "found_inf")}
        names = "lr", "eps", "weight_decay", "amsgrad", "maximize", "fused", "capturable"
        for group in self.param_groups:
            lists: list[list[Tensor]] = [[] for _ in range(6)]
            self._init_group(group, *lists)
            beta1, beta2 = group["betas"]
            settings: dict[str, Any] = {name: group[name] for name in names} | scaling
            update = functools.partial(
                adam, beta1=beta1, beta2=beta2, decoupled_weight_decay=True, **settings
            )
            _by_shares(update, *lists)
