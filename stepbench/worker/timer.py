"""The one timer. It times a stretch of consecutive steps, and waits for the card only at the end."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from stepbench.worker.stepping import OneStep, Steps, drive, plain_step

_SCHEDULER = Path("/proc/thread-self/schedstat")
# Work that outlasts the last step by more than both of these was on a stream that the events did not follow.
_STRAY_SHARE = 0.02
_STRAY_SECONDS = 0.002


def uses_card(device: torch.device) -> bool:
    """A step may use the GPU whatever it was told."""
    return device.type == "cuda" or torch.cuda.is_initialized()


def synchronize(device: torch.device) -> None:
    if uses_card(device):
        torch.cuda.synchronize()


def time_once(step: OneStep, device: torch.device) -> Steps[tuple[float, object]]:
    """From an idle device until it is idle again, for what happens once: set-up, a first step."""
    synchronize(device)
    start = time.perf_counter()
    returned = yield from step()
    synchronize(device)
    return time.perf_counter() - start, returned


def time_call(run: Callable[[], object], device: torch.device) -> tuple[float, object]:
    return drive(time_once(plain_step, device), run)


def _queued_so_far() -> float:
    try:
        return int(_SCHEDULER.read_bytes().split()[1]) / 1e9
    except OSError:
        return 0


class ThreadClock:
    """What this thread does with its time: it runs, queues for a core that is taken, or waits."""

    def __init__(self) -> None:
        self._queued = _queued_so_far()
        self._running = time.thread_time()

    def split(self, seconds: float) -> tuple[float, float]:
        """The seconds queued and those waited, of a span that began and ended just inside this clock's."""
        idle = max(0, seconds - (time.thread_time() - self._running))
        queued = min(_queued_so_far() - self._queued, idle)
        return queued, idle - queued


@dataclass
class Times:
    """One value a step. Only a CPU's clock knows what was queued and waited."""

    seconds: list[float] = field(default_factory=list)
    queued: list[float] = field(default_factory=list)
    waited: list[float] = field(default_factory=list)


class HostClock:
    """On a CPU a step's work is done when it returns."""

    followed_all_work = True

    def __init__(self) -> None:
        self._times = Times()

    def step(self, step: OneStep) -> Steps[object]:
        thread = ThreadClock()
        start = time.perf_counter()
        returned = yield from step()
        seconds = time.perf_counter() - start
        queued, waited = thread.split(seconds)
        self._times.seconds.append(seconds)
        self._times.queued.append(queued)
        self._times.waited.append(waited)
        return returned

    def unfinished_steps(self) -> int:
        return 0

    def stop(self) -> Times:
        return self._times


class CardClock:
    """The host runs ahead of a GPU, so a step ends when the card passes an event recorded after it."""

    def __init__(self) -> None:
        torch.cuda.synchronize()
        self.followed_all_work = True
        self._stream = torch.cuda.current_stream()
        self._events: list[torch.cuda.Event] = []
        self._passed = 1  # the first event ends no step
        self._record()

    def _record(self) -> torch.cuda.Event:
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        self._events.append(event)
        return event

    def step(self, step: OneStep) -> Steps[object]:
        returned = yield from step()
        self._record()
        return returned

    def unfinished_steps(self) -> int:
        while self._passed < len(self._events) and self._events[self._passed].query():
            self._passed += 1
        return len(self._events) - self._passed

    def stop(self) -> Times:
        torch.cuda.synchronize()
        self._record().synchronize()
        events = self._events
        spans = [events[n].elapsed_time(events[n + 1]) / 1000 for n in range(len(events) - 1)]
        total = sum(spans)
        stray = spans.pop()
        if stray > max(_STRAY_SHARE * total, _STRAY_SECONDS):
            self.followed_all_work = False
            return Times([total / len(spans)] * len(spans))
        return Times(spans)


Clock = HostClock | CardClock


def start_clock(device: torch.device) -> Clock:
    return CardClock() if uses_card(device) else HostClock()
