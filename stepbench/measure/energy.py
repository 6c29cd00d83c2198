"""The card's mean power while a step trains, from NVML's energy counter.

The counter moves about ten times a second, so a reading is exact only at the moment that it changes. Catching
those moments takes many calls into the driver, which is why this has steps of its own that are not timed.
"""

import threading
import time

from stepbench.host import gpu
from stepbench.measure.live import SETTLING_SECONDS, LiveSide

_SECONDS = 1.0
_POLL_SECONDS = 0.002

Tick = tuple[float, float]
"""When the counter changed, and to how many joules."""


def _collect(uuid: str, ticks: list[Tick], done: threading.Event) -> None:
    latest = gpu.joules_used(uuid)
    while not done.wait(_POLL_SECONDS):
        joules = gpu.joules_used(uuid)
        if joules is not None and joules != latest:
            ticks.append((time.monotonic(), joules))
            latest = joules


def mean_watts(ticks: list[Tick], start: float, end: float) -> float | None:
    """None unless the ticks span half of the time."""
    inside = [tick for tick in ticks if start <= tick[0] <= end]
    if not inside:
        return None
    (first, before), (last, after) = inside[0], inside[-1]
    if last - first < (end - start) / 2:
        return None
    return (after - before) / (last - first)


def measure(live: LiveSide) -> None:
    """Fills in the power of a paused side's result, if it uses a card that has a counter."""
    uuid = live.result.device.get("uuid")
    if not (uuid and live.uses_card) or gpu.joules_used(uuid) is None:
        return
    ticks: list[Tick] = []
    done = threading.Event()
    collector = threading.Thread(target=_collect, args=(uuid, ticks, done), daemon=True)
    collector.start()
    steps = live.steps_in(_SECONDS)
    lead_in = live.steps_in(SETTLING_SECONDS)
    try:
        with live.awake():
            turn = live.call("time_steps", lead_in=lead_in, at_least=steps, drain=live.has_helpers)
            end = time.monotonic()
    finally:
        done.set()
        collector.join()
    if lead_in + steps > live.worker.last_step / 4:  # a short script may have been started again among them
        return
    live.result.watts = mean_watts(ticks, end - sum(turn["seconds"]), end)
    live.result.watts_allowed = gpu.watts_allowed(uuid)
