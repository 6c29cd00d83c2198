"""Counts the items in the batches that a script's model gets."""

import statistics
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FrameType

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from stepbench.worker.releases import begins_compiled_call, passed_over_whole
from stepbench.worker.script.boundaries import is_inside_backward
from stepbench.worker.script.inputs import Size, find_batch

_MODULE_CALL = nn.Module._call_impl.__code__


class _Tally:
    """One step's batches. One that the model goes over again is more work, and not more items."""

    def __init__(self) -> None:
        self.sizes: list[Size] = []
        self._passes = 0
        self._has_counted_in_this_pass = False
        self._seen = WeakIdKeyDictionary()

    def end_pass(self) -> None:
        self._passes += 1
        self._has_counted_in_this_pass = False

    def add(self, size: Size, tensor: Tensor | None, weight_writes: int) -> None:
        if tensor is not None and self._was_seen(tensor, weight_writes):
            return
        is_an_output = tensor is not None and tensor.grad_fn is not None
        # A recursive block gets its own output, and checkpointing calls the model again in backward.
        if self._has_counted_in_this_pass and (is_an_output or is_inside_backward()):
            return
        self._has_counted_in_this_pass = True
        self.sizes.append(size)

    def _was_seen(self, tensor: Tensor, weight_writes: int) -> bool:
        """In this pass, or with other weights, as under SAM and L-BFGS.

        With the same weights in a later pass it is a synthetic batch that stands for several, and counts.
        """
        if tensor.layout != torch.strided or tensor.is_inference():
            return False
        views = self._seen.setdefault(tensor if tensor._base is None else tensor._base, {})
        view = tensor.storage_offset(), tensor.shape, tensor._version
        if view not in views:
            views[view] = self._passes, weight_writes
            return False
        passes, first_writes = views[view]
        views[view] = self._passes, first_writes
        return passes == self._passes or first_writes != weight_writes


class Batches:
    """The model is the first module with weights that a step calls with gradients on.

    Module hooks would change what torch.compile makes of it, so this looks on as a profiler does.
    """

    def __init__(self, weight_writes: Callable[[], int]) -> None:
        self._weight_writes = weight_writes
        self._tally = _Tally()
        self._model: object = None
        self._inside: FrameType | None = None
        self.is_open = False

    def begin(self) -> None:
        """At an update by any optimiser. So a GAN's batch counts once, though both of its halves use it."""
        self._tally = _Tally()
        self._model = None
        self.is_open = True
        self._look()

    def after_backward(self) -> None:
        """Another micro-batch may follow."""
        self._tally.end_pass()
        self._look()

    def _look(self) -> None:
        if self.is_open and sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def look_away(self) -> None:
        self._inside = None
        if sys.getprofile() == self._on_event:
            sys.setprofile(None)

    def end(self) -> Size | None:
        self.is_open = False
        self._model = None
        self.look_away()
        if not self._tally.sizes:
            return None
        samples, tokens = zip(*self._tally.sizes, strict=True)
        return sum(samples), sum(tokens)

    @passed_over_whole  # it is called in the middle of compiled functions too
    def _on_event(self, frame: FrameType, event: str, argument: object) -> None:
        if event == "return" and frame is self._inside:
            self._inside = None
        if event != "call" or self._inside is not None:
            return
        code = frame.f_code
        if code is _MODULE_CALL:
            self._inside = frame
            module = frame.f_locals["self"]
            if any(weight.requires_grad for weight in module.parameters()):
                self._note(module, frame)
        elif begins_compiled_call(code):
            self._inside = frame
            self._note(frame.f_locals["fn"], frame)

    def _note(self, model: object, frame: FrameType) -> None:
        batch = find_batch((frame.f_locals["args"], frame.f_locals["kwargs"]))
        if batch is None or not torch.is_grad_enabled():
            return
        if self._model is None:
            self._model = model
        if model is self._model:
            self._tally.add(batch.size, batch.tensor, self._weight_writes())
        else:
            self.look_away()  # what it gets from here on may be another model's output


@dataclass(frozen=True)
class Items:
    count: float
    unit: str
    varies: bool


def items_a_step(sizes: Sequence[Size]) -> Items:
    """Tokens where there are any. Where padding makes them vary, samples say more."""
    samples, tokens = zip(*sizes, strict=True)
    counts, unit = samples, "sample"
    if all(tokens) and (len(set(tokens)) == 1 or len(set(samples)) > 1):
        counts, unit = tokens, "tok"
    return Items(statistics.mean(counts), unit, len(set(counts)) > 1)
