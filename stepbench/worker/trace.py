"""Reads operators and kernels out of torch's profiler."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal
from unittest import mock

import torch
from torch._C._profiler import _ExperimentalConfig
from torch.autograd.profiler import profile

from stepbench.errors import StepError
from stepbench.worker.objects import live
from stepbench.worker.releases import PROFILES_ALL_THREADS
from stepbench.worker.stepping import OneStep, Steps

_LAUNCHES = ("cudaLaunchKernel", "cuLaunchKernel", "cudaLaunchCooperativeKernel", "cudaGraphLaunch")
_COMPILED_GRAPH = "## Call CompiledFxGraph"
_CALL_SECONDS = 5e-6  # about what an operator on one element takes under the profiler


@dataclass(frozen=True, slots=True)
class Event:
    kind: Literal["operator", "launch", "kernel", "copy", "annotation", "other"]
    name: str
    start: float
    end: float
    thread: int

    @property
    def seconds(self) -> float:
        return self.end - self.start


def _kind(event: Any) -> Any:
    name, on_host = event.name(), event.device_type() == torch.autograd.DeviceType.CPU
    if event.is_user_annotation():
        return "annotation" if on_host else "other"
    if not on_host:
        return "copy" if name.startswith(("Memcpy", "Memset")) else "kernel"
    if name.startswith(_LAUNCHES):
        return "launch"
    return "operator" if "::" in name and not name.startswith(("autograd::", "torch::autograd")) else "other"


@contextmanager
def _as_the_only_one(profiler: profile) -> Iterator[None]:
    """A script's own profiler may be recording, warming up, or about to begin."""
    taken = StepError("it keeps running torch's profiler, of which a process has only one: turn that off")
    if torch.autograd._profiler_enabled():
        raise taken
    another = mock.Mock(return_value=None)
    with ExitStack() as stack:
        try:
            stack.enter_context(profiler)
        except RuntimeError:
            if any(other.entered for other in live(profile) if other is not profiler):
                raise taken from None
            raise
        for name in ("_prepare_trace", "_start_trace", "__exit__"):
            stack.enter_context(mock.patch.object(profile, name, another))
        yield
    if another.called:
        raise taken


def record(
    step: OneStep, device: torch.device, *, all_threads: bool = False, shapes: bool = False
) -> Steps[tuple[list[Event], profile]]:
    """The events of one step, in order of their start, in seconds from the start of the trace."""
    card = "cuda" if device.type == "cuda" else None
    every_thread = _ExperimentalConfig(profile_all_threads=True) if all_threads else None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        profiler = profile(
            use_device=card, use_kineto=True, record_shapes=shapes, experimental_config=every_thread
        )
        with _as_the_only_one(profiler):
            yield from step()
    # The profiler's own event tree takes ten times as long to build.
    results: Any = profiler.kineto_results
    zero = results.trace_start_ns()
    events = [
        Event(_kind(e), e.name(), (e.start_ns() - zero) / 1e9, (e.end_ns() - zero) / 1e9, e.start_thread_id())
        for e in results.events()
    ]
    return sorted(events, key=lambda event: (event.start, -event.end)), profiler


def record_training(
    step: OneStep, device: torch.device, has_threads: bool, between: Callable[[], Steps[None]]
) -> Steps[list[Event] | None]:
    """The events of one step. Other threads count only if the work is there, and not a loader's alone.

    None if it may be in a thread that this torch cannot profile.
    """
    own, _ = yield from record(step, device)
    runs_operators = bool(outermost_operators(own))
    if runs_operators and (_has_backward(own) or not has_threads):
        return own
    if not PROFILES_ALL_THREADS:
        return None if has_threads else own
    yield from between()
    everywhere, _ = yield from record(step, device, all_threads=True)
    if runs_operators and not _has_backward(everywhere):
        return own
    return everywhere


def _has_backward(events: Iterable[Event]) -> bool:
    return any(event.name.startswith("autograd::engine") for event in events)


def outermost_operators(events: Iterable[Event]) -> list[Event]:
    """Those that the program called, without the ones that they call in turn."""
    busy_until: dict[int, float] = defaultdict(float)
    outermost = []
    for event in events:
        if event.kind == "operator" and event.start >= busy_until[event.thread]:
            busy_until[event.thread] = event.end
            outermost.append(event)
    return outermost


def arithmetic(events: Iterable[Event]) -> list[Event]:
    """A CPU's outermost operators and compiled graphs, each less what calling it and its parts costs."""
    busy_until: dict[int, float] = defaultdict(float)
    latest: dict[int, int] = {}
    found: list[Event] = []
    for event in events:
        if event.kind != "operator" and not event.name.startswith(_COMPILED_GRAPH):
            continue
        if event.start >= busy_until[event.thread]:
            busy_until[event.thread] = event.end
            latest[event.thread] = len(found)
            found.append(event)
        outer = found[latest[event.thread]]
        found[latest[event.thread]] = replace(outer, end=max(outer.end - _CALL_SECONDS, outer.start))
    return found


def seconds_by_name(events: Iterable[Event]) -> dict[str, float]:
    """Heaviest first."""
    total: dict[str, float] = defaultdict(float)
    for event in events:
        total[event.name] += event.seconds
    return dict(sorted(total.items(), key=lambda item: -item[1]))


def counts(events: list[Event], device: torch.device) -> dict[str, int]:
    found = {"operators": len(outermost_operators(events))}
    kinds = Counter(event.kind for event in events)
    # Launches with no kernel mean that the profiler was not let onto the card: that is no count of zero.
    if device.type == "cuda" and (kinds["kernel"] or not kinds["launch"]):
        found |= {"launches": kinds["launch"], "kernels": kinds["kernel"]}
    return found
