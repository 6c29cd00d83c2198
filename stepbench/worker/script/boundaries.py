"""Finds where one step of a script ends and the next begins."""

import functools
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.optim import Optimizer, optimizer

from stepbench.worker.compiling import untraced
from stepbench.worker.releases import passed_over

_MOST_UPDATES_A_STEP = 128  # a WGAN's critic takes up to a hundred for each of the generator's


def is_capturing() -> bool:
    """A step that goes into a CUDA graph is not run, and nothing may wait for the card meanwhile."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_inside_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _is_nested() -> bool:
    """A subclass that calls `super().step()`, or a wrapper such as Lookahead, updates once and not twice."""
    steps = 0
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        steps += code.co_name == "wrapper" and code.co_filename == optimizer.__file__
        frame = frame.f_back
    return steps > 1


def first_parameter(optimiser: Any) -> Any:
    for variable in getattr(optimiser, "_trainable_variables", ()):  # as Keras has them
        return variable.value
    groups = getattr(optimiser, "param_groups", ())
    return next((parameter for group in groups for parameter in group["params"]), None)


class Boundaries:
    """A step lasts from one update by the leading optimiser to its next. That is the first one to update."""

    def __init__(
        self,
        before_update: Callable[[], None],
        after_step: Callable[[Any], None],
        after_other_update: Callable[[], None],
    ) -> None:
        """`after_step` gets one of the trained parameters."""
        self._before_update = before_update
        self._after_step = after_step
        self._after_other_update = after_other_update
        # Known by a parameter, since some scripts make a new optimiser for each epoch.
        self._leader: Callable[[], Any] = lambda: None
        self._updates_by_others: dict[int, int] = {}
        self._inside_scaler = False
        self._put_off: Any = None
        """The parameter of an update inside the running backward pass, the leader's if it has made one."""
        self._follows_backward = False
        self._backward_depth = 0
        self.changed_leader = False

    def install(self) -> None:
        optimizer.register_optimizer_step_pre_hook(untraced(self._pre_hook))
        optimizer.register_optimizer_step_post_hook(untraced(self._post_hook))
        scaled_step = torch.amp.GradScaler.step
        before, after = untraced(self._before), untraced(self._after)

        # A scaler that finds an overflow does not call the optimiser, and that is a step all the same.
        @functools.wraps(scaled_step)
        @passed_over
        def step(scaler: Any, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            # fastai hands it a callback, and makes the update afterwards.
            if not (scaler.is_enabled() and isinstance(optimizer, Optimizer)):
                return scaled_step(scaler, optimizer, *args, **kwargs)
            before(optimizer)
            self._inside_scaler = True
            try:
                returned = scaled_step(scaler, optimizer, *args, **kwargs)
            finally:
                self._inside_scaler = False
            after(optimizer)
            return returned

        torch.amp.GradScaler.step = step  # type: ignore[method-assign, assignment]

    def follow_optimiser(self, owner: type, name: str) -> None:
        """For a framework whose optimisers are not torch's. `name` is the method that updates."""
        update = getattr(owner, name)
        before, after = untraced(self._before), untraced(self._after)

        @functools.wraps(update)
        @passed_over
        def wrapper(optimiser: Any, *args: Any, **kwargs: Any) -> Any:
            before(optimiser)
            returned = update(optimiser, *args, **kwargs)
            after(optimiser)
            return returned

        setattr(owner, name, wrapper)

    def _pre_hook(self, optimiser: Optimizer, *_: object) -> None:
        if not self._inside_scaler and not _is_nested():
            self._before(optimiser)

    def _post_hook(self, optimiser: Optimizer, *_: object) -> None:
        if not self._inside_scaler and not _is_nested():
            self._after(optimiser)

    def _leads(self, parameter: Any) -> bool:
        leader = self._leader()
        return leader is None or leader is parameter

    def _leader_is_put_off(self) -> bool:
        return self._put_off is not None and self._leads(self._put_off)

    def _before(self, optimiser: Optimizer) -> None:
        if self._leads(first_parameter(optimiser)) and not (is_capturing() or self._leader_is_put_off()):
            self._before_update()

    def _after(self, optimiser: Optimizer) -> None:
        parameter = first_parameter(optimiser)
        if parameter is None or is_capturing():
            return
        if not is_inside_backward():
            self._updated(parameter)
            return
        # The pass is half done, on a GPU in another thread, and torch will undo what is set up inside it.
        if not self._leader_is_put_off():
            self._put_off = parameter
        if not self._follows_backward:
            self._follows_backward = True
            self._follow_backward(torch.Tensor)
            self._follow_backward(torch.autograd)

    def _follow_backward(self, owner: Any) -> None:
        backward = owner.backward
        after = untraced(self.after_backward)

        @functools.wraps(backward)
        @passed_over
        def wrapper(*args: Any, **kwargs: Any) -> None:
            self._backward_depth += 1
            try:
                backward(*args, **kwargs)
            finally:
                self._backward_depth -= 1
            after()

        owner.backward = wrapper

    def after_backward(self) -> None:
        """Updates inside a backward pass count as one, made when the script's own call of it returns."""
        if self._put_off is not None and not self._backward_depth:
            parameter, self._put_off = self._put_off, None
            self._updated(parameter)

    def _updated(self, parameter: Any) -> None:
        if not self._leads(parameter):
            updates = self._updates_by_others.get(id(parameter), 0) + 1
            self._updates_by_others[id(parameter)] = updates
            if updates <= _MOST_UPDATES_A_STEP:
                self._after_other_update()
                return
            self.changed_leader = True
        self._leader = weakref.ref(parameter)
        self._updates_by_others.clear()
        self._after_step(parameter)
