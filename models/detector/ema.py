"""An exponential moving average of a model's state: as a loop, and as a few calls with the same bits."""

import copy
import gc
import math
import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from models.detector import kernels

_WATCHES = 16

Copy = tuple[list[Tensor], list[Tensor]]
"""Destinations and their sources."""


def unwrap(model: nn.Module) -> nn.Module:
    """The module inside any DDP and `torch.compile` wrappers."""
    while True:
        if isinstance(model, DistributedDataParallel | nn.DataParallel):
            model = model.module
        elif hasattr(model, "_orig_mod"):
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _state(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and buffers, by the names that they would have if no part were compiled."""
    state = model.state_dict(keep_vars=True)
    return {key.replace("_orig_mod.", ""): value for key, value in state.items() if isinstance(value, Tensor)}


class LoopEMA(nn.Module):
    """`module` is the average. Floating state is averaged, and the rest, such as counters, is copied."""

    def __init__(self, model: nn.Module, decay: float = 0.9999, ramp: float = 1000) -> None:
        super().__init__()
        self.module = copy.deepcopy(unwrap(model)).eval().requires_grad_(False)
        self.decay = decay
        self.ramp = ramp
        self.updates = 0

    def update(self, model: nn.Module) -> None:
        self.blend(model, *self.advance())

    def advance(self) -> tuple[float, float]:
        """Count an update, and return the shares that the average and the model have in it."""
        self.updates += 1
        decay = self.decay * (1 - math.exp(-self.updates / self.ramp))
        return decay, 1 - decay

    @torch.no_grad()
    def blend(self, model: nn.Module, keep: float | Tensor, take: float | Tensor) -> None:
        """The shares may be tensors on the device, so that a CUDA graph can read new ones at each replay."""
        for average, current in self._pairs(unwrap(model)):
            if average.is_floating_point():
                average *= keep
                average += take * current
            else:
                average.copy_(current)

    def _pairs(self, model: nn.Module) -> list[tuple[Tensor, Tensor]]:
        averages, currents = _state(self.module), _state(model)
        if unshared := sorted(averages.keys() ^ currents.keys()):
            owner = "the average" if unshared[0] in averages else "the model"
            raise ValueError(f"the model and its average have different keys: only {owner} has {unshared[0]}")
        for key, average in averages.items():
            if average.shape != currents[key].shape:
                shapes = (
                    f"{tuple(currents[key].shape)} in the model and {tuple(average.shape)} in its average"
                )
                raise ValueError(f"{key} is {shapes}")
        # Tied weights have several keys, and must move once.
        return list({id(average): (average, currents[key]) for key, average in averages.items()}.values())

    def get_extra_state(self) -> int:
        return self.updates

    def set_extra_state(self, state: int) -> None:
        self.updates = state


def _suit_the_kernel(currents: list[Tensor], homes: list[Tensor]) -> bool:
    """It reads fp32 in the order of memory, on the current card."""
    device = homes[0].device
    if not kernels.available(homes[0]) or (
        device.type == "cuda" and device.index != torch.cuda.current_device()
    ):
        return False
    return all(
        current.dtype == home.dtype == torch.float32
        and current.device == device
        and current.stride() == home.stride()
        for current, home in zip(currents, homes, strict=True)
    )


class _Pack:
    """Floating tensors of one kind, with their averages moved into a single buffer."""

    def __init__(self, averages: list[Tensor], currents: list[Tensor]) -> None:
        # Foreach calls are fast only on aligned tensors with equal strides.
        sizes = [-(-average.numel() // 8) * 8 for average in averages]
        strides = [torch.empty_like(current, device="meta").stride() for current in currents]

        def views(flat: Tensor) -> list[Tensor]:
            parts = zip(flat.split(sizes), currents, strides, strict=True)
            return [part.as_strided(current.shape, stride) for part, current, stride in parts]

        self.flat = averages[0].new_zeros(sum(sizes))
        homes = views(self.flat)
        for average, home in zip(averages, homes, strict=True):
            average.data = home.copy_(average)
        self.copies: list[Copy] = []
        """To be made before each `blend`."""
        self.pieces: Tensor | None = None
        if _suit_the_kernel(currents, homes):
            from models.detector.kernels import averaging

            self.pieces = averaging.table_of_pieces(currents, homes)
        else:
            self.scratch = torch.zeros_like(self.flat, dtype=currents[0].dtype)
            self.copies.append((views(self.scratch), currents))

    def blend(self, keep: float | Tensor, take: float | Tensor) -> None:
        if self.pieces is not None:
            from models.detector.kernels import averaging

            averaging.blend(self.flat, self.pieces, keep, take)
            return
        # Multiplying and adding in one call, with `alpha` or `lerp`, rounds differently from the loop.
        self.flat.mul_(keep).add_(self.scratch.mul_(take))


class _Watch:
    """Notices a change to some of a model's tables of parameters, buffers and modules, or tensors' places.

    `.to()` gives a buffer a new tensor and a parameter new memory; `assign=True` replaces both.
    """

    def __init__(self, tables: list[Any], tensors: list[Tensor]) -> None:
        self._tables, self._tensors = tables, tensors
        self._members = gc.get_referents(*tables)
        self._addresses = list(map(Tensor.data_ptr, tensors))

    def is_unchanged(self) -> bool:
        # What the tables hold, in one call: walking them in Python would take longer than the update.
        members = gc.get_referents(*self._tables)
        return (
            len(members) == len(self._members)
            and all(map(operator.is_, members, self._members))
            and self._addresses == list(map(Tensor.data_ptr, self._tensors))
        )


class _Plan:
    """The tensor lists for one model, and what it takes to notice that they are out of date."""

    def __init__(self, pairs: Iterable[tuple[Tensor, Tensor]], average: nn.Module, model: nn.Module) -> None:
        kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for mean, current in pairs:
            means, currents = kinds.setdefault((mean.dtype, current.dtype, mean.device), ([], []))
            means.append(mean)
            currents.append(current)
        self.packs = [_Pack(*lists) for lists in kinds.values() if lists[0][0].is_floating_point()]
        self.copies = [lists for lists in kinds.values() if not lists[0][0].is_floating_point()]
        self.copies += [lists for pack in self.packs for lists in pack.copies]
        self.graph: torch.cuda.CUDAGraph | None = None

        self.roots = average, model
        modules = [module for root in self.roots for module in root.modules()]
        tables = [table for m in modules for table in (m._parameters, m._buffers, m._modules)]
        tensors = [tensor for lists in kinds.values() for side in lists for tensor in side]
        self.watches = [_Watch(tables[n::_WATCHES], tensors[n::_WATCHES]) for n in range(_WATCHES)]
        self.devices = {tensor.device for tensor in tensors}

    def copy(self) -> None:
        for destinations, sources in self.copies:
            torch._foreach_copy_(destinations, sources)

    def replay_copy(self) -> None:
        """`copy`, as a CUDA graph where it can be: the host checks the lists for longer than a GPU copies."""
        on_this_gpu = all(d.type == "cuda" and d.index == torch.cuda.current_device() for d in self.devices)
        if not (self.copies and on_this_gpu) or torch.cuda.is_current_stream_capturing():
            self.copy()
            return
        if self.graph is None:
            self.copy()  # loads the kernels
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
                self.copy()
        self.graph.replay()

    def fits(self, average: nn.Module, model: nn.Module) -> bool:
        return self.roots == (average, model) and all(watch.is_unchanged() for watch in self.watches)


class ForeachEMA(LoopEMA):
    """Bit for bit the same average as `LoopEMA`, without a pass through Python for each tensor."""

    _plan: _Plan | None = None

    @torch.no_grad()
    def blend(self, model: nn.Module, keep: float | Tensor, take: float | Tensor) -> None:
        model = unwrap(model)
        if self._plan is None or not self._still_fits(self._plan, model):
            self._plan = _Plan(self._pairs(model), self.module, model)
        if isinstance(keep, Tensor):  # the caller has a graph of its own
            self._plan.copy()
        else:
            self._plan.replay_copy()
        for pack in self._plan.packs:
            pack.blend(keep, take)

    def _still_fits(self, plan: _Plan, model: nn.Module) -> bool:
        return plan.fits(self.module, model)

    def __getstate__(self) -> dict[str, Any]:
        """A copy or a pickle leaves out the plan, which would drag the trained model along."""
        return {**super().__getstate__(), "_plan": None}


class StaticEMA(ForeachEMA):
    """For a model whose tensors stay in their places after the first update, as a CUDA graph needs them to.

    Checking them all takes the host longer than a GPU takes to update, so each update checks a sixteenth.
    """

    _checks = 0

    def _still_fits(self, plan: _Plan, model: nn.Module) -> bool:
        self._checks += 1
        _require_in_place(plan.roots == (self.module, model))
        _require_in_place(plan.watches[self._checks % _WATCHES].is_unchanged())
        return True

    def get_extra_state(self) -> int:
        """An average that may have read a tensor's old place is never saved."""
        _require_in_place(self._plan is None or self._plan.fits(*self._plan.roots))
        return super().get_extra_state()


def _require_in_place(in_place: bool) -> None:
    if not in_place:
        raise RuntimeError(
            "a tensor of the model or of its average was moved or replaced, which StaticEMA cannot follow: "
            "write in place, or use ForeachEMA"
        )
