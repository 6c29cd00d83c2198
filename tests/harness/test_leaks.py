"""Which growth of memory is a leak, on a side that is made up."""

import contextlib

import pytest

from stepbench.measure import leaks


class Growing:
    """Steps of 20 ms, after each of which `held(steps)` bytes are in use."""

    awake = contextlib.nullcontext

    def __init__(self, held):
        self.held, self.steps = held, 3

    def steps_in(self, seconds):
        return round(seconds / 0.02)

    def call(self, method, steps=0):
        self.steps += steps
        return {"host": self.held(self.steps), "steps": self.steps, "process": 1}


@pytest.mark.parametrize(
    ("held", "expected"),
    [
        (lambda step: 100_000 * step, {"host": 100_000}),
        (lambda step: 2_000_000 * (step // 100), {"host": 20_000}),
        (lambda step: 900 * step, {"host": 900}),
        (lambda step: 100_000 * min(step, 300), {}),
        (lambda step: 5_000_000 * (step > 50), {}),
    ],
    ids=["steady", "in rare lumps", "slight", "a buffer that fills", "once"],
)
def test_growth_has_to_go_on(held, expected):
    side = Growing(held)
    before, after = side.call("memory_in_use"), side.call("take_steps", steps=200)
    assert leaks.since(side, before, after) == expected


def test_what_is_taken_between_steps_is_no_part_of_a_leak():
    side = Growing(lambda step: 2_000 * step)
    before, after = side.call("memory_in_use"), side.call("take_steps", steps=200)
    side.held = lambda step: 2_000 * step + 30_000_000  # as when its metrics load a kernel
    assert leaks.since(side, before, after) == {"host": 2_000}
