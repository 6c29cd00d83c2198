"""How far and which way each trained parameter moves, in a few numbers that two runs can be compared by."""

import hashlib
import math
from typing import Any

import torch
from torch import Tensor, nn

from stepbench.worker.objects import live

_SAMPLE = 4096
_DIRECTIONS = 16
_UPDATES = 3  # a missing zero_grad shows from the second
# Where a step is one micro-batch, updates are many steps apart.
_MOST_STEPS_TO_AN_UPDATE = 48
_MOST_STEPS_AFTER_AN_UPDATE = 16
_SPREADING_PRIME = 2_654_435_761


def local(tensor: Tensor) -> Tensor:
    """This rank's part, of a tensor that FSDP has sharded."""
    return getattr(tensor, "_local_tensor", tensor)


def _is_plain(tensor: Tensor) -> bool:
    """Quantised and placeholder tensors cannot be sampled."""
    tensor = local(tensor)
    if type(tensor) not in (nn.Parameter, Tensor) or tensor.layout != torch.strided or tensor.is_meta:
        return False
    return tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() > 0


def _sample(tensor: Tensor) -> Tensor:
    """The same elements whatever the tensor's layout and device."""
    tensor = local(tensor)
    places = torch.arange(min(tensor.numel(), _SAMPLE), device=tensor.device)
    if tensor.numel() > _SAMPLE:
        places = places * _SPREADING_PRIME % tensor.numel()
    return tensor.detach().take(places).cpu().double()


def _names(modules: list[nn.Module]) -> dict[int, str]:
    """By the parameter's id, its name in the largest module that holds it."""
    built = [module for module in modules if "_parameters" in vars(module) and "_modules" in vars(module)]
    children = {id(child) for module in built for child in module.children()}
    roots = [dict(module.named_parameters()) for module in built if id(module) not in children]
    names = {}
    for root in sorted(roots, key=len):
        for name, parameter in root.items():
            names[id(parameter)] = name.replace("_orig_mod.", "")
    return names


def _direction(movement: Tensor, signs: Tensor) -> str:
    """A count sketch, which keeps angles: each element is added, with a fixed sign, to one of a few sums."""
    signed = nn.functional.pad(movement * signs[: len(movement)], (0, -len(movement) % _DIRECTIONS))
    sums = signed.view(-1, _DIRECTIONS).sum(0)
    scale = 127 / (sums.abs().max().item() or 1)
    return bytes(round(value * scale) % 256 for value in sums.tolist()).hex()


class Weights:
    """The parameters of every `torch.optim` optimiser or, where there is none, all that take a gradient."""

    def __init__(self) -> None:
        found = live(torch.optim.Optimizer, nn.Module, Tensor)
        optimisers = [each for each in found if isinstance(each, torch.optim.Optimizer)]
        groups = [group for optimiser in optimisers for group in getattr(optimiser, "param_groups", ())]
        trained = [parameter for group in groups for parameter in group["params"]]
        self.has_optimiser = bool(trained)
        if not trained:
            tensors = [each for each in found if type(each) in (nn.Parameter, Tensor)]
            trained = [tensor for tensor in tensors if tensor.requires_grad and tensor.is_leaf]
        self._parameters = list({id(tensor): tensor for tensor in trained if _is_plain(tensor)}.values())
        self._starts = [_sample(parameter) for parameter in self._parameters]
        self._names = _names([each for each in found if isinstance(each, nn.Module)])
        self._steps = 0
        self._first_update: int | None = None
        self.taken: list[dict[str, Any]] | None = None

    def after_step(self) -> None:
        """Takes the `movements` after three updates, wherever in the warm-up that falls."""
        self._steps += 1
        if self._first_update is None and self.have_moved():
            self._first_update = self._steps
        if self._first_update:
            due = min(_UPDATES * self._first_update, self._first_update + _MOST_STEPS_AFTER_AN_UPDATE)
        else:
            due = _MOST_STEPS_TO_AN_UPDATE if self.has_optimiser else _UPDATES
        if self._steps >= due:
            self.taken = self.movements()

    def count_writes(self) -> int:
        """It grows whenever a parameter is changed in place."""
        return sum(parameter._version for parameter in self._parameters)

    def have_moved(self) -> bool:
        pairs = zip(self._parameters, self._starts, strict=True)
        return any(not torch.equal(_sample(parameter), start) for parameter, start in pairs)

    def movements(self) -> list[dict[str, Any]]:
        """The fields of a `compare.weights.Movement` for each parameter."""
        signs = torch.randint(2, (_SAMPLE,), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
        found = []
        for parameter, start in zip(self._parameters, self._starts, strict=True):
            # Masks hold infinities, which do not move.
            movement = (_sample(parameter) - start).nan_to_num(0, 0, 0)
            shape = "x".join(map(str, parameter.shape))
            found.append(
                {
                    "name": self._names.get(id(parameter), f"a tensor of {shape or 1}"),
                    "size": parameter.numel(),
                    "start": hashlib.sha256(repr(start[:64].tolist()).encode()).hexdigest()[:8],
                    "distance": movement.norm().item() / math.sqrt(len(movement)),
                    "direction": _direction(movement, signs),
                    "frozen": not parameter.requires_grad,
                }
            )
        return found
