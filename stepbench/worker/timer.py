"""The one timer."""

import time
from collections.abc import Callable
from pathlib import Path

import torch

_SCHEDULER = Path("/proc/thread-self/schedstat")


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        getattr(torch, device.type).synchronize()
    elif torch.cuda.is_initialized():  # a step may use the GPU whatever it was told
        torch.cuda.synchronize()


def time_call(run: Callable[[], object], device: torch.device) -> tuple[float, object]:
    """Seconds from an idle device until it has finished all that `run` gave it, and what `run` returned."""
    synchronize(device)
    start = time.perf_counter()
    returned = run()
    synchronize(device)
    return time.perf_counter() - start, returned


def _queued() -> float:
    try:
        return int(_SCHEDULER.read_bytes().split()[1]) / 1e9
    except OSError:
        return 0


class QueueClock:
    """How long this thread was ready to run while its core ran something else. Sleep does not count."""

    def __init__(self) -> None:
        self._queued, self._running = _queued(), time.thread_time()

    def within(self, seconds: float) -> float:
        """Of a timed span that began and ended a moment inside this clock's own."""
        running = time.thread_time() - self._running
        return max(0, min(_queued() - self._queued, seconds - running))


def slowed(run: Callable[[], object], device: torch.device, share: float) -> Callable[[], object]:
    """`run`, taking longer by `share` of its own time: a known slowdown to test a measurement with."""

    def slower() -> object:
        clock = QueueClock()
        seconds, returned = time_call(run, device)
        now = time.thread_time if device.type == "cpu" else time.perf_counter
        until = now() + share * (seconds - (clock.within(seconds) if device.type == "cpu" else 0))
        while now() < until:
            pass
        return returned

    return slower
