"""What the trainers need around `torch.optim`: groups by name, resuming, and safety under a CUDA graph."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

Groups = Mapping[str, Mapping[str, Any]]
"""AdamW's settings for the parameters whose names contain a regular expression. The first match counts."""

_SETTINGS = ("lr", "betas", "eps", "weight_decay")
# These say how an update is computed, not what it is, so they do not travel between trainers.
_IMPLEMENTATION = ("fused", "foreach", "capturable")


def parameter_groups(model: nn.Module, groups: Groups) -> list[dict[str, Any]]:
    """For an optimiser: the parameters that match no pattern, if there are any, then each pattern's."""
    left = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    found = []
    for pattern, settings in groups.items():
        for setting in settings:
            if setting not in _SETTINGS:
                raise ValueError(
                    f"the group {pattern!r} sets {setting}, which is none of {', '.join(_SETTINGS)}"
                )
        names = [name for name in left if re.search(pattern, name)]
        if not names:
            raise ValueError(f"the group {pattern!r} matches no parameter that earlier groups have left")
        found.append({"params": [(name, left.pop(name)) for name in names], **settings})
    if left:
        found.insert(0, {"params": list(left.items())})
    return found


@torch.no_grad()
def load_in_place(optimizer: Optimizer, saved: Mapping[str, Any]) -> None:
    """`load_state_dict`, for a state that another trainer may have saved.

    PyTorch's would take over that trainer's implementation and memory layout, share its tensors, and free
    the ones that a captured graph updates.
    """
    if _names(saved["param_groups"]) != _names(optimizer.param_groups):
        raise ValueError("the state was saved with other parameter groups than this trainer has")
    groups = [
        theirs | {key: ours[key] for key in _IMPLEMENTATION if key in ours}
        for ours, theirs in zip(optimizer.param_groups, saved["param_groups"], strict=True)
    ]
    held = dict(optimizer.state)
    # The base class's, so that a subclass can call this function from its own.
    Optimizer.load_state_dict(optimizer, {"state": saved["state"], "param_groups": groups})
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter not in held and parameter not in optimizer.state:
                continue
            homes, loaded = held.get(parameter, {}), optimizer.state[parameter]
            # What had not been made yet when the state was saved starts at zero.
            for key in homes.keys() - loaded.keys():
                loaded[key] = torch.zeros_like(homes[key])
            for key, value in loaded.items():
                if key in homes and isinstance(value, Tensor):
                    loaded[key] = homes[key].copy_(value)
                elif isinstance(value, Tensor):
                    loaded[key] = _new_home(key, value, parameter, group).copy_(value)


def _names(groups: list[dict[str, Any]]) -> list[object]:
    """Each group's names or, for an optimiser that was given none, their number."""
    return [group.get("param_names", len(group["params"])) for group in groups]


def _new_home(key: str, value: Tensor, parameter: Tensor, group: dict[str, Any]) -> Tensor:
    if key == "step" and not (group.get("fused") or group.get("capturable")):
        return torch.empty_like(value, device="cpu")
    if value.shape == parameter.shape:
        return torch.empty_like(parameter)  # a fused step pairs elements by their place in memory
    return torch.empty_like(value)


class DeviceRates:
    """Each group's `lr` as a tensor on the device, from which a graph can read a new one at each replay."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self.tensors = [torch.zeros((), device=device) for _ in optimizer.param_groups]
        self._sent = [0.0] * len(self.tensors)

    def send(self) -> None:
        """Only a change is sent. A capture follows a step at the same rates, so no rate is built into it."""
        for index, group in enumerate(self._optimizer.param_groups):
            rate = float(group["lr"])
            if rate != self._sent[index]:
                self.tensors[index].fill_(rate)
                self._sent[index] = rate


@contextmanager
def at_rates(optimizer: Optimizer, rates: Sequence[float | Tensor]) -> Iterator[None]:
    """Each group's `lr` is put back afterwards, as many schedulers compute the next from the last."""
    groups = optimizer.param_groups
    scheduled = [group["lr"] for group in groups]
    for group, rate in zip(groups, rates, strict=True):
        group["lr"] = rate
    try:
        yield
    finally:
        for group, rate in zip(groups, scheduled, strict=True):
            group["lr"] = rate


class GraphGuard:
    """What a CUDA graph of an optimiser's step has built in. A replay would ignore a change to any of it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._settings = _fixed_settings(optimizer)
        self._parameters = _parameter_places(optimizer)

    def check(self, optimizer: Optimizer) -> None:
        if optimizer is not self._optimizer:
            raise RuntimeError("the optimiser was replaced after the step was captured")
        if _parameter_places(optimizer) != self._parameters:
            raise RuntimeError(
                "a parameter was added, frozen or given new memory after the step was captured; "
                "write to one in place, as with p.data.copy_(x)"
            )
        if _fixed_settings(optimizer) != self._settings:
            raise RuntimeError(
                "betas, momentum, eps or weight_decay changed after the step was captured, and a graph "
                "follows only lr; give OneCycleLR or CyclicLR cycle_momentum=False, or train without graphs"
            )


def _fixed_settings(optimizer: Optimizer) -> list[object]:
    return [
        (*group.get("betas", ()), group.get("momentum"), group["eps"], group["weight_decay"])
        for group in optimizer.param_groups
    ]


def _parameter_places(optimizer: Optimizer) -> list[object]:
    return [(p.data_ptr(), p.requires_grad) for group in optimizer.param_groups for p in group["params"]]
