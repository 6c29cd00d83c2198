"""Follows a step through its phases and modules, from the calls that it makes into torch."""

import functools
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch.optim import optimizer
from torch.utils.data.dataloader import _BaseDataLoaderIter

from stepbench.core.diagnosis import BACKWARD, COMMUNICATION, COPIES, DATA, FORWARD, OPTIMISER, REST
from stepbench.worker import compiling
from stepbench.worker.compiling import kept_eager
from stepbench.worker.imports import Checkout
from stepbench.worker.objects import live
from stepbench.worker.releases import passed_over

# A loop with no DataLoader has a function of its own, as nanoGPT has `get_batch`.
_FETCHES_DATA = re.compile(r"_?(get|next|load|fetch|read|sample|make)_?\w*?(batch|data)")
_COLLECTIVES = (
    "all_reduce", "all_gather", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single",
    "broadcast", "reduce", "barrier", "send", "recv",
)  # fmt: skip
# What a phase calls is part of it, but for these.
_MAY_BEGIN_INSIDE = {
    DATA: (COPIES, COMMUNICATION),
    COPIES: (),
    FORWARD: (COMMUNICATION,),
    BACKWARD: (COMMUNICATION,),
    OPTIMISER: (REST, COMMUNICATION),  # a closure is no part of it
    COMMUNICATION: (),
}


class Phases:
    """A subclass hears of what the step does."""

    def __init__(self) -> None:
        self._open: list[str] = []
        self.modules: list[torch.nn.Module] = []
        """Those that are running, outermost first."""

    def on_change(self, phase: str) -> None:
        """Before `current` becomes `phase`."""

    def on_call(self, phase: str, subject: Any) -> None:
        """`subject` is the module, the loader's iterator or the optimiser."""

    def on_module_end(self) -> None:
        """Before it leaves `modules`."""

    @property
    def current(self) -> str:
        return next(iter(self._open[-1:]), REST)  # in one read, as another thread looks too

    def enter(self, phase: str, subject: Any = None) -> None:
        outer = self.current
        self.on_call(phase, subject)
        if outer != REST and phase not in _MAY_BEGIN_INSIDE[outer]:
            phase = outer
        if phase != outer:
            self.on_change(phase)
        self._open.append(phase)

    def leave(self) -> None:
        if not self._open:
            return  # it began before the following did
        outer = self._open[-2] if len(self._open) > 1 else REST
        if self.current != outer:
            self.on_change(outer)
        self._open.pop()

    def enter_module(self, module: torch.nn.Module) -> None:
        self.enter(FORWARD, module)
        self.modules.append(module)

    def leave_module(self) -> None:
        self.on_module_end()
        self.modules.pop()
        self.leave()

    def await_gradients(self) -> None:
        if self.current == BACKWARD:
            self.on_change(COMMUNICATION)
            self._open[-1] = COMMUNICATION


class Marking(Phases):
    def __init__(self, mark: Callable[[str], None]) -> None:
        super().__init__()
        self._mark = mark

    def on_change(self, phase: str) -> None:
        self._mark(phase)


def _wrapped(original: Any, enter: Callable[..., None], leave: Callable[[], None]) -> Callable[..., Any]:
    """`enter` gets the first argument."""
    enter, leave = kept_eager(enter), kept_eager(leave)

    @functools.wraps(original, updated=())
    @passed_over
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        enter(args[0] if args else None)
        try:
            return original(*args, **kwargs)
        finally:
            leave()

    return wrapper


def _data_functions(checkout: Checkout) -> Iterator[tuple[object, str]]:
    for module in list(sys.modules.values()):
        names = getattr(module, "__dict__", {})
        file = names.get("__file__")
        if not (isinstance(file, str) and file.startswith(str(checkout.top)) and checkout.owns(file)):
            continue
        classes = [each for each in names.values() if type(each) is type and each.__module__ in sys.modules]
        for owner in (module, *(each for each in classes if each.__module__ == module.__name__)):
            for name, value in list(vars(owner).items()):
                if _FETCHES_DATA.fullmatch(name) and inspect.isfunction(value):
                    yield owner, name


def _has_other_ranks() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _telling_its_end(backward: Callable[..., Any], phases: Phases) -> Callable[..., Any]:
    """DDP waits for its all-reduces in a callback at the end of the pass. This one is queued before it."""

    def queue(gradient: object) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(phases.await_gradients)

    @passed_over
    def wrapper(tensors: Any, *args: Any, **kwargs: Any) -> Any:
        is_inside_another = torch._C._current_graph_task_id() != -1  # as under checkpointing
        if isinstance(tensors, torch.Tensor) and tensors.requires_grad and not is_inside_another:
            tensors.register_hook(queue)
        return backward(tensors, *args, **kwargs)

    return wrapper


def _follow_optimisers(stack: ExitStack, phases: Phases) -> None:
    """A script is held inside one of these hooks, while torch loops over them. So the tables are swapped."""

    def apart(argument: Any) -> Any:
        if not callable(argument):
            return argument
        return _wrapped(argument, lambda _: phases.enter(REST), phases.leave)

    def before(optimiser: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, Any]:
        phases.enter(OPTIMISER, optimiser)
        return tuple(map(apart, args)), {name: apart(value) for name, value in kwargs.items()}

    hooks: dict[str, Callable[..., Any]] = {
        "_global_optimizer_pre_hooks": before,
        "_global_optimizer_post_hooks": lambda *_: phases.leave(),
    }
    for name, hook in hooks.items():
        table = OrderedDict({-1: kept_eager(hook), **getattr(optimizer, name)})
        stack.enter_context(mock.patch.object(optimizer, name, table))


def _follow_modules_compiled_in_place(stack: ExitStack, phases: Phases) -> None:
    def follow(module: torch.nn.Module) -> None:
        call = _wrapped(
            module._compiled_call_impl, lambda _: phases.enter_module(module), phases.leave_module
        )
        stack.enter_context(mock.patch.object(module, "_compiled_call_impl", call))

    for module in live(torch.nn.Module):
        if vars(module).get("_compiled_call_impl"):
            follow(module)


@contextmanager
def followed(phases: Phases, checkout: Checkout) -> Iterator[None]:
    def around(owner: Any, name: str, phase: str, original: Any = None) -> None:
        enter = functools.partial(phases.enter, phase)
        wrapper = _wrapped(original or getattr(owner, name), enter, phases.leave)
        stack.enter_context(mock.patch.object(owner, name, wrapper))

    # Compiled code would be compiled anew for a change to what it calls.
    is_compiled = compiling.has_compiled()
    modules = sys.modules["torch._dynamo"].OptimizedModule if is_compiled else torch.nn.Module
    backward = torch.autograd.backward
    with ExitStack() as stack:
        call = _wrapped(modules.__call__, phases.enter_module, phases.leave_module)
        stack.enter_context(mock.patch.object(modules, "__call__", call))
        around(_BaseDataLoaderIter, "__next__", DATA)
        for owner, name in _data_functions(checkout):
            around(owner, name, DATA)
        if _has_other_ranks():
            backward = _telling_its_end(backward, phases)
        around(torch.autograd, "backward", BACKWARD, backward)
        if is_compiled:
            _follow_modules_compiled_in_place(stack, phases)
        else:
            stack.enter_context(compiling.not_compiling())
            for name in ("to", "cuda", "pin_memory"):
                around(torch.Tensor, name, COPIES)
            for name in _COLLECTIVES if _has_other_ranks() else ():
                around(torch.distributed, name, COMMUNICATION)
        _follow_optimisers(stack, phases)
        yield
