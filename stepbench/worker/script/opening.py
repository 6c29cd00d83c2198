"""Watches a script's first steps for what a suite would declare: losses, items and trained weights."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from stepbench.worker import outputs
from stepbench.worker.compiling import has_compiled, untraced
from stepbench.worker.releases import passed_over
from stepbench.worker.script.batches import Batches, Items, items_a_step
from stepbench.worker.script.boundaries import is_capturing, is_inside_backward
from stepbench.worker.script.inputs import Size
from stepbench.worker.session import OUTPUT_STEPS
from stepbench.worker.stepping import OneStep, Steps
from stepbench.worker.weights import Weights, local


def _listed(tensors: Any) -> Sequence[Any]:
    return tensors if isinstance(tensors, list | tuple) else [tensors]


def _number(tensor: Tensor) -> Tensor:
    return local(tensor).detach().reshape(())


class Opening:
    """It takes its hooks out again, so that timed steps pay nothing for them."""

    def __init__(self, on_backward: Callable[[], None]) -> None:
        self.losses: list[Any] = []
        """One a step: the sum of what `backward` was called on, or what the script declared."""
        self.sizes: list[Size] = []
        self.declared_items: list[float] = []
        self.weights: Weights | None = None
        self.batches = Batches(lambda: self.weights.count_writes() if self.weights else 0)
        self.set_up_at: float | None = None
        """When the first optimiser was built, unless something had been compiled by then."""
        self.is_open = True
        self._is_over = False
        self._own_size: Size | None = None
        self._own_declared: float | None = None
        """This rank's part of the latest step that was watched, as `_own_size` is."""
        self._on_backward = on_backward
        self._roots: list[Tensor] = []
        self._unscaled: dict[int, Tensor] = {}
        self._hooks = ExitStack()

    def _wrap(self, owner: Any, name: str, after: Callable[..., None]) -> None:
        original = getattr(owner, name)
        after = untraced(after)

        @functools.wraps(original)
        @passed_over
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            returned = original(*args, **kwargs)
            if self.is_open or self.batches.is_open:
                after(returned, *args, **kwargs)
            return returned

        def restore() -> None:
            if getattr(owner, name) is wrapper:  # a library may have wrapped it in turn
                setattr(owner, name, original)

        setattr(owner, name, wrapper)
        self._hooks.callback(restore)

    def install(self) -> None:
        self._wrap(torch.autograd, "backward", self._after_backward)
        self._wrap(torch.amp.GradScaler, "scale", self._after_scaling)
        self._wrap(torch.optim.Optimizer, "add_param_group", self._after_building)

    def _after_building(self, *_: object, **__: object) -> None:
        if self.set_up_at is None and not has_compiled():
            self.set_up_at = time.monotonic()

    def _after_scaling(self, scaled: object, scaler: object, outputs: object) -> None:
        if isinstance(outputs, Tensor):
            self._unscaled = {id(scaled): outputs.detach()}

    def _after_backward(
        self, returned: None, tensors: Any, grad_tensors: Any = None, *_: object, **__: object
    ) -> None:
        if is_inside_backward() or is_capturing():  # checkpointing runs one pass inside another
            return
        for root, factor in itertools.zip_longest(_listed(tensors), _listed(grad_tensors)):
            if isinstance(root, Tensor) and root.numel() == 1:
                loss = _number(self._unscaled.pop(id(root), root))
                self._roots.append(loss.clone() if factor is None else loss * _number(factor))
        self.batches.after_backward()
        self._on_backward()

    def declare(self, items: float) -> None:
        self._own_declared = items
        if self.is_open:
            self.declared_items.append(items)

    def before_update(self) -> None:
        """Whatever the order of several optimisers, each has made equally many updates by now."""
        if self._is_over:
            return
        if self.weights is None:
            self.weights = Weights()
        elif self.weights.taken is None:
            self.weights.after_step()

    def end_step(self, loss: object) -> Size | None:
        """The size of the step's batches. The first step, in which everything compiles, is not looked at."""
        size = self.batches.end()
        self._own_size = size or self._own_size
        if loss is not None:
            self.losses.append(outputs.small_copy(loss))
        elif self._roots:
            self.losses.append(sum(root.item() for root in self._roots))
        else:
            self.losses.append(None)
        self._roots = []
        if len(self.losses) >= OUTPUT_STEPS:
            self.close()
        return size

    def close(self) -> None:
        self.is_open = False
        self.batches.end()
        self._hooks.close()

    def cut_short(self) -> None:
        """For a script of very few steps. Weights cannot be compared after fewer updates than usual."""
        self.close()
        if self.weights and self.weights.taken is None:
            self.weights = None
        self._is_over = True

    def growth(self, step: OneStep, unit: str) -> Steps[float | None]:
        """Watches one more step. Its items, as a multiple of those in the first steps."""
        declared = self._own_declared
        self._wrap(torch.autograd, "backward", self._after_backward)
        self.batches.begin()
        with self._hooks:
            yield from step()
        size = self.batches.end()
        now_declared, self._own_declared = self._own_declared, declared
        if declared and now_declared:
            return now_declared / declared
        part = unit == "tok"
        if size and self._own_size and self._own_size[part]:
            return size[part] / self._own_size[part]
        return None

    def items(self) -> Items | None:
        if self.declared_items:
            return Items(statistics.mean(self.declared_items), "item", len(set(self.declared_items)) > 1)
        if self.sizes:
            return items_a_step(self.sizes)
        return None
