"""Finds which micro-batches fit in a rank's free memory, and how long each takes."""

from collections.abc import Callable
from typing import NamedTuple

from stepbench.ddp.balance import Speed
from stepbench.errors import StepError


class Trial(NamedTuple):
    seconds: float
    update_seconds: float
    peak_bytes: int


def probe(attempt: Callable[[int], Trial | None], largest: int, room: float) -> Speed:
    """`attempt` gives None where it ran out of memory. Sizes rise, so that one too large is seen coming."""
    trials: dict[int, Trial] = {}

    def fits(size: int) -> bool:
        if (trial := attempt(size)) is not None and trial.peak_bytes <= room:
            trials[size] = trial
        return size in trials

    size = max(1, largest // 4)
    while not fits(size):
        if size == 1:
            raise StepError("out of memory: not even a micro-batch of 1 fits in the free memory")
        largest, size = size - 1, size // 2
    while (size := min(2 * max(trials), largest, _expected_limit(trials, room) or largest)) > max(trials):
        if not fits(size):
            largest = (size + max(trials)) // 2
    return Speed(
        list(trials), [trial.seconds for trial in trials.values()], trials[max(trials)].update_seconds
    )


def _expected_limit(trials: dict[int, Trial], room: float) -> int | None:
    """Where the line through the last two peaks meets `room`."""
    if len(trials) < 2:
        return None
    low, high = list(trials)[-2:]
    slope = (trials[high].peak_bytes - trials[low].peak_bytes) / (high - low)
    return high + int((room - trials[high].peak_bytes) / slope) if slope > 0 else None
