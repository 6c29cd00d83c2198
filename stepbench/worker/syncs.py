"""Finds the places where the host waits for the device, or on a CPU would have to.

Dispatch modes would switch torch.compile off, so this wraps kernels and methods instead.
"""

import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch

# Operators that return a Python value, or whose output's shape depends on the data.
_OPERATORS = (
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive", "repeat_interleave.Tensor",
)  # fmt: skip
_TORCH = str(Path(torch.__file__).parent) + os.sep
_WORKER = str(Path(__file__).parent) + os.sep
# These work on host tensors wherever the model is: step counters, samplers, augmentations.
_HOST_CODE = (
    f"{_TORCH}optim/",
    f"{_TORCH}utils/data/",
    "/torchvision/transforms/",
    "/torchvision/tv_tensors/",
)
# These check their arguments' values on a CPU alone.
_CPU_CHECKS = ("one_hot", "multinomial")

Report = Callable[[str], None]


def _caller() -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename.startswith((_WORKER, f"{_TORCH}_dynamo/", warnings.__file__)):
        frame = frame.f_back
    return frame


def _site(root: Path) -> str:
    """`file:line` of the innermost frame in the project, or failing that outside torch."""
    frames, frame = [], _caller()
    while frame and not frame.f_code.co_filename.endswith(f"{_WORKER}session.py"):
        frames.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    for file, line in frames:
        if file.startswith(f"{root}/") and "/site-packages/" not in file.removeprefix(str(root)):
            return f"{Path(file).relative_to(root)}:{line}"
    for file, line in frames:
        if not file.startswith((_TORCH, _WORKER, "<")):
            return f"{file.rpartition('/site-packages/')[2]}:{line}"
    return "inside torch"


def _untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Called at a graph break, a plain wrapper would itself be compiled."""
    return torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function


class _CpuWatch:
    """Takes every tensor for a device tensor, but for those that `.cpu()` has brought to the host."""

    def __init__(self, note: Callable[[], None]) -> None:
        self._note, self._thread = note, threading.get_ident()
        self._inside = False
        self._on_host: dict[int, torch.UntypedStorage] = {}

    def _counts(self, tensor: object) -> bool:
        if self._inside or threading.get_ident() != self._thread:
            return False
        if type(tensor) in (torch.Tensor, torch.nn.Parameter) and isinstance(tensor, torch.Tensor):  # noqa: SIM102
            if tensor.layout == torch.strided and tensor.untyped_storage()._cdata in self._on_host:
                return False
        frame = _caller()
        while frame and not frame.f_code.co_filename.startswith(_WORKER):
            if any(part in frame.f_code.co_filename for part in _HOST_CODE):
                return False
            if not frame.f_code.co_filename.startswith(_TORCH):
                break
            frame = frame.f_back
        return True

    def _quietly(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return function(*args, **kwargs)
        was, self._inside = self._inside, True
        try:
            return function(*args, **kwargs)
        finally:
            self._inside = was

    def _host(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout == torch.strided:
            self._on_host[tensor.untyped_storage()._cdata] = tensor.untyped_storage()
        return tensor

    def _kernel(self, original: Any, counted: bool, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if counted and kwargs.get("output_size") is None and self._counts(args[0]):
            self._note()
        return self._quietly(original.call_boxed, keys, *args, **kwargs)

    def _method(self, name: str) -> Callable[..., Any]:
        original = getattr(torch.Tensor, name)

        def method(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            # `.to(device)` gets a torch.device; the bare word asks for the host on any machine.
            asked = (*args[:1], kwargs.get("device"))
            to_host = any(isinstance(a, str) and a == "cpu" for a in asked) and not kwargs.get("non_blocking")
            if (name == "to" and not to_host) or not self._counts(tensor):
                return original(tensor, *args, **kwargs)
            self._note()
            result = self._quietly(original, tensor, *args, **kwargs)
            return self._host(result.clone()) if isinstance(result, torch.Tensor) else result

        return _untraced(method)

    def install(self, stack: ExitStack) -> None:
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for name in (*_OPERATORS, *_CPU_CHECKS):
                original = torch.library.get_kernel(f"aten::{name}", "CPU")
                kernel = functools.partial(self._kernel, original, name in _OPERATORS)
                library.impl(name, _untraced(kernel), "CPU", with_keyset=True)
        for name in ("tolist", "cpu", "to"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, self._method(name)))


def _watch_cuda(stack: ExitStack, note: Callable[[], None]) -> None:
    def show(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            note()

    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("always")
    warnings.showwarning = _untraced(show)
    torch.cuda.set_sync_debug_mode("warn")
    stack.callback(torch.cuda.set_sync_debug_mode, "default")

    # The debug mode does not see explicit waits.
    def noting(original: Callable[..., None]) -> Callable[..., None]:
        def wait(*args: Any, **kwargs: Any) -> None:
            note()
            original(*args, **kwargs)

        return _untraced(wait)

    for owner in (torch.cuda, torch.cuda.Event, torch.accelerator):
        stack.enter_context(mock.patch.object(owner, "synchronize", noting(owner.synchronize)))


@contextmanager
def watching(device: torch.device, root: Path, report: Report) -> Iterator[None]:
    """Calls `report` with the source line of each sync in the body."""

    def note() -> None:
        report(_site(root))

    with ExitStack() as stack:
        if device.type == "cuda":
            _watch_cuda(stack, note)
        else:
            _CpuWatch(note).install(stack)
        yield
