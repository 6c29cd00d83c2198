"""Finds memory that grows from step to step."""

from stepbench.measure.live import LiveSide

SMALLEST_LEAK = 1024
"""Bytes a step. Below it lies a list of losses, which takes a gigabyte in a million steps at most."""
_PLACES = {"host", "card"}
_CONFIRMATIONS = 2
_CONFIRMING_SECONDS = 1.0
_FEWEST_STEPS = 4
_LARGE_LEAK = 16 * SMALLEST_LEAK

Reading = dict[str, int]
"""The bytes in use on the `host` and the `card`, after so many `steps` of a `process`."""


def _growth(before: Reading, after: Reading) -> dict[str, float]:
    steps = after["steps"] - before["steps"]
    if after["process"] != before["process"] or not steps:  # a script has ended in between
        return dict.fromkeys(after.keys() & _PLACES, 0)
    return {place: (after[place] - before[place]) / steps for place in after.keys() & _PLACES}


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
            live.call("take_steps", steps=steps)
            readings.append(live.call("memory_in_use"))
            latest = _growth(*readings[-2:])
            leaking = {place for place in leaking if latest[place] >= SMALLEST_LEAK}
    return slight | {place: round(_growth(readings[0], readings[-1])[place]) for place in sorted(leaking)}
