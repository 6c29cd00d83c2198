"""Finds memory that grows from step to step."""

from itertools import accumulate

from stepbench.measure.live import LiveSide

SMALLEST_LEAK = 1024
"""Bytes a step. Below it lies a list of losses, which takes a gigabyte in a million steps at most."""
_PLACES = {"host", "card"}
_CONFIRMATIONS = 2
_CONFIRMING_SECONDS = 1.0
_FEWEST_STEPS = 4
_STEPS_TO_SEE_A_FALL = 8
_LARGE_LEAK = 16 * SMALLEST_LEAK

Reading = dict[str, int]
"""The bytes in use on the `host` and the `card`, after so many `steps` of a `process`."""


def _growth(before: Reading, after: Reading) -> dict[str, float]:
    steps = after["steps"] - before["steps"]
    if after["process"] != before["process"] or not steps:  # a script has ended in between
        return dict.fromkeys(after.keys() & _PLACES, 0)
    return {place: (after[place] - before[place]) / steps for place in after.keys() & _PLACES}


def _reading_after(live: LiveSide, steps: int) -> Reading:
    live.call("take_steps", steps=steps)
    return live.call("memory_in_use")


def _beyond_scatter(live: LiveSide, places: set[str], first: Reading, last: Reading) -> set[str]:
    """The places that grew from `first` to `last` by more than they fall again in the next few steps.

    Memory that goes up and down, as with batches of uneven size, rises three times running once in 24.
    """
    later = [_reading_after(live, 1) for _ in range(_STEPS_TO_SEE_A_FALL)]
    readings = [last, *(reading for reading in later if reading["process"] == last["process"])]

    def largest_fall(place: str) -> int:
        held = [reading[place] for reading in readings]
        return max(highest - now for highest, now in zip(accumulate(held, max), held, strict=True))

    return {place for place in places if last[place] - first[place] > largest_fall(place)}


def since(live: LiveSide, before: Reading, after: Reading) -> dict[str, int]:
    """Bytes a step by place. A cache or a queue that fills stops growing, so growth has to go on."""
    found = _growth(before, after)
    leaking = {place for place, growth in found.items() if growth >= SMALLEST_LEAK}
    slight = {place: round(growth) for place, growth in found.items() if 1 <= growth < SMALLEST_LEAK}
    if not leaking:
        return slight
    steps = max(live.steps_in(_CONFIRMING_SECONDS), _FEWEST_STEPS)
    if max(found.values()) >= _LARGE_LEAK:  # which may come in rare lumps
        steps = max(steps, after["steps"] - before["steps"])
    with live.awake():
        # Not `after`: what the worker was asked since then may have taken memory, and is no step.
        readings = [live.call("memory_in_use")]
        while leaking and len(readings) <= _CONFIRMATIONS:
            readings.append(_reading_after(live, steps))
            latest = _growth(*readings[-2:])
            leaking = {place for place in leaking if latest[place] >= SMALLEST_LEAK}
        if leaking:
            leaking = _beyond_scatter(live, leaking, readings[0], readings[-1])
    return slight | {place: round(_growth(readings[0], readings[-1])[place]) for place in sorted(leaking)}
