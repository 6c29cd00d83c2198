"""The one timer."""

import time
from collections.abc import Callable

import torch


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


def slowed(run: Callable[[], object], device: torch.device, share: float) -> Callable[[], object]:
    """`run`, taking longer by exactly `share` of its time: a known slowdown to test a measurement with."""

    def slower() -> object:
        seconds, returned = time_call(run, device)
        until = time.perf_counter() + share * seconds
        while time.perf_counter() < until:
            pass
        return returned

    return slower
