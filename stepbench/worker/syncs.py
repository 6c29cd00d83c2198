"""Finds the places where the host waits for the device, or on a CPU would have to.

Dispatch modes would switch torch.compile off, so this wraps kernels and methods instead.
"""

import functools
import os
import sys
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any
from unittest import mock

import torch

from stepbench.worker import releases
from stepbench.worker.compiling import is_inside_compiled_call, kept_eager, not_compiling
from stepbench.worker.host_tensors import HostTensors
from stepbench.worker.stepping import OneStep, Steps

# Operators that return a Python value, or whose output's shape depends on the data.
_OPERATORS = (
    "_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique", "_unique2",
    "unique_dim", "unique_consecutive", "repeat_interleave.Tensor",
)  # fmt: skip
_TORCH = str(Path(torch.__file__).parent) + os.sep
_WORKER = str(Path(__file__).parent) + os.sep
# These work on host tensors wherever the model is: step counters and augmentations.
_HOST_CODE = (f"{_TORCH}optim/", "/torchvision/transforms/", "/torchvision/tv_tensors/")
# So does all that a data loader calls, the project's dataset included.
_LOADER_CODE = f"{_TORCH}utils/data/"
# These read a value on a CPU alone, mostly to check it.
_CPU_READS = (
    "one_hot", "multinomial", "_assert_async", "_assert_async.msg", "std.correction", "var.correction",
)  # fmt: skip
# So do the gradients of a whole tensor's extremes.
_CPU_READS_BACKWARD = ("MaxBackward1", "MinBackward1", "MedianBackward0", "NanmedianBackward0")

Report = Callable[[str], None]


def _stack() -> list[tuple[str, int]]:
    """The file and line of each frame inside the step, innermost first, without the harness's own."""
    frames = []
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_filename != f"{_WORKER}stepping.py":
        file = frame.f_code.co_filename
        if not file.startswith((_WORKER, f"{_TORCH}_dynamo/", warnings.__file__)):
            frames.append((file, frame.f_lineno))
        frame = frame.f_back
    return frames


def _site(root: Path) -> str:
    """`file:line` of the innermost frame in the project, or failing that outside torch."""
    frames = _stack()
    for file, line in frames:
        if file.startswith(f"{root}/") and "/site-packages/" not in file.removeprefix(str(root)):
            return f"{Path(file).relative_to(root)}:{line}"
    for file, line in frames:
        if not file.startswith((_TORCH, "<")):
            return f"{file.rpartition('/site-packages/')[2]}:{line}"
    return "inside torch"


def _in_host_code() -> bool:
    files = [file for file, _ in _stack()]
    if any(file.startswith(_LOADER_CODE) for file in files):
        return True
    for file in files:
        if any(part in file for part in _HOST_CODE):
            return True
        if not file.startswith(_TORCH):
            break
    return False


class _CpuWatch:
    """Counts the calls that would wait on a GPU, made on tensors that would be there."""

    def __init__(self, root: Path, report: Report, on_host: HostTensors) -> None:
        self._root = root
        self._report = report
        self.on_host = on_host
        self._thread = threading.local()
        self._thread.trains = True

    def _note(self) -> None:
        """Another thread is taken for a loader's, unless it runs a backward pass or does all the work."""
        if getattr(self._thread, "trains", False) or self.on_host.main_thread_is_idle:
            self._report(_site(self._root))
        else:
            vars(self._thread).setdefault("held_back", []).append(_site(self._root))

    def _noting_the_thread(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def backward(*args: Any, **kwargs: Any) -> Any:
            self._thread.trains = True
            for site in vars(self._thread).pop("held_back", ()):
                self._report(site)
            return original(*args, **kwargs)

        return kept_eager(backward)

    def _counts(self, tensor: object) -> bool:
        if getattr(self._thread, "inside", False):
            return False
        node = torch._C._current_autograd_node()
        if node and node.name() in _CPU_READS_BACKWARD:
            return False
        return tensor not in self.on_host and not _in_host_code()

    def _quietly(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One sync is often made of others."""
        was_inside = getattr(self._thread, "inside", False)
        self._thread.inside = True
        try:
            return function(*args, **kwargs)
        finally:
            self._thread.inside = was_inside

    def _kernel(self, original: Any, counted: bool, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if counted and kwargs.get("output_size") is None and self._counts(args[0]):
            self._note()
        return self._quietly(original, keys, *args, **kwargs)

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
            if isinstance(result, torch.Tensor):
                return self.on_host.add(result.clone())
            return result

        method.__name__ = name  # by which `HostTensors` knows it
        return kept_eager(method)

    def install(self, stack: ExitStack) -> None:
        library = torch.library.Library("aten", "IMPL")
        stack.callback(library._destroy)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for name in (*_OPERATORS, *_CPU_READS):
                key, original = releases.cpu_kernel(name)
                kernel = functools.partial(self._kernel, original, name in _OPERATORS)
                library.impl(name, kept_eager(kernel), key, with_keyset=True)
        for name in ("tolist", "cpu", "to"):
            stack.enter_context(mock.patch.object(torch.Tensor, name, self._method(name)))
        backward = self._noting_the_thread(torch.autograd._engine_run_backward)
        stack.enter_context(mock.patch.object(torch.autograd, "_engine_run_backward", backward))


def _watch_cuda(stack: ExitStack, note: Callable[[], None]) -> None:
    def show(message: Warning | str, *_: object, **__: object) -> None:
        if "called a synchronizing CUDA operation" in str(message):
            note()

    stack.enter_context(warnings.catch_warnings())
    warnings.simplefilter("always")
    warnings.showwarning = kept_eager(show)
    torch.cuda.set_sync_debug_mode("warn")
    stack.callback(torch.cuda.set_sync_debug_mode, "default")

    # The debug mode does not see explicit waits.
    def noting(original: Callable[..., None]) -> Callable[..., None]:
        def wait(*args: Any, **kwargs: Any) -> None:
            note()
            original(*args, **kwargs)

        return kept_eager(wait)

    for owner in (torch.cuda, torch.cuda.Event, torch.accelerator):
        stack.enter_context(mock.patch.object(owner, "synchronize", noting(owner.synchronize)))


@contextmanager
def _watching(device: torch.device, root: Path, report: Report, follow: HostTensors | None) -> Iterator[None]:
    """Calls `report` with the source line of each sync in the body.

    With `follow`, a CPU leaves out the tensors that the body keeps on the host. That does not suit
    compiled code.
    """
    with ExitStack() as stack:
        if device.type == "cuda":
            _watch_cuda(stack, lambda: report(_site(root)))
        else:
            watch = _CpuWatch(root, report, follow or HostTensors(has_model=False))
            watch.install(stack)
            if follow:
                follow.follow(stack)
        yield


def by_step(
    step: OneStep,
    steps: int,
    device: torch.device,
    root: Path,
    *,
    compiled: bool,
    has_model: bool,
    key: Callable[[str], Any] = str,
) -> Steps[dict[Any, list[int]]]:
    """For the `key` of each source line that syncs, how often it did in each of `steps` steps."""

    def watch(follow: HostTensors | None) -> Steps[dict[Any, list[int]]]:
        found: dict[Any, list[int]] = defaultdict(lambda: [0] * steps)
        done = 0

        def report(site: str) -> None:
            found[key(site)][min(done, steps - 1)] += 1

        with _watching(device, root, report, follow):
            while done < steps:
                yield from step()
                done += 1
        return dict(found)

    def watch_eagerly() -> Steps[dict[Any, list[int]]]:
        with not_compiling():
            if is_inside_compiled_call():
                yield from step()
            return (yield from watch(HostTensors(has_model)))

    if not compiled:
        return (yield from watch_eagerly())
    found = yield from watch(follow=None)
    if not found or device.type != "cpu":
        return found
    # Following tensors would recompile, so an eager run says which of these lines are the host's.
    on_device = yield from watch_eagerly()
    return {site: counts for site, counts in found.items() if site in on_device}
