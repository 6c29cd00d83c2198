"""Runs one stretch: an untimed lead-in, then timed steps, with no pause between any two."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from stepbench.worker import outputs
from stepbench.worker.prefetch import Queues
from stepbench.worker.stepping import OneStep, Steps
from stepbench.worker.timer import CardClock, start_clock

# A loader that is 3% slower than its step loses one batch of its lead in this many steps.
_PATIENCE_STEPS = 32
_PATIENCE_SECONDS = 0.7
_LONGEST_DRAIN_SECONDS = 10
# Copying a loss takes the host about 0.1 ms. This often, that is a thousandth of the time.
_CHECK_SECONDS = 0.1


@dataclass(frozen=True)
class Length:
    """The timed steps are `at_least`, and more up to `at_most` for as long as `seconds` last."""

    at_least: int
    at_most: int = 0
    seconds: float = 0
    lead_in: int = 0
    """Untimed steps, in which the host gets ahead of the card."""


class Stretch:
    def __init__(
        self, step: OneStep, device: torch.device, steps_before: int, pace: float, room: float = math.inf
    ) -> None:
        """`pace` is about how many seconds a step takes, and `room` how many steps there are to be had."""
        self._one_step = step
        self._room = room
        self._pace = pace
        self._clock = start_clock(device)
        self._steps_before = steps_before
        self._next_check = 1
        self._returned: object = None
        self._kept: dict[int, object] = {}
        self.steps = 0

    def _step(self) -> Steps[None]:
        self._returned = None  # or a large output would be held through the next step
        self._returned = yield from self._clock.step(self._one_step)
        self.steps += 1
        if self.steps < self._next_check:
            return
        copy = outputs.small_copy(self._returned)
        self._kept[self._steps_before + self.steps] = copy
        if isinstance(self._clock, CardClock):  # a CPU's clock stands still between steps
            self._next_check = self.steps + math.ceil(_CHECK_SECONDS * len(tree_leaves(copy)) / self._pace)

    def _seconds_since(self, start: float) -> float:
        """With the work that the card has been given and has not done."""
        return time.monotonic() - start + self._clock.unfinished_steps() * self._pace

    def _has_steps_to_spare(self) -> bool:
        """Half of them at least are kept for timing."""
        return 2 * (self.steps + 1) <= self._room

    def drain(self, queues: Queues) -> Steps[None]:
        """Step until the lead that loaders gained during a pause has stopped shrinking."""
        start = time.monotonic()
        lowest = queues.ready() + 1  # the step that the card is working on
        steps_since_low, seconds_at_low = 0, 0.0
        while self._has_steps_to_spare():
            yield from self._step()
            # A batch that the host has passed on to the card's queue is still part of the lead.
            lead = queues.ready() + self._clock.unfinished_steps()
            seconds = self._seconds_since(start)
            steps_since_low += 1
            if lead < lowest:
                lowest, steps_since_low, seconds_at_low = lead, 0, seconds
            settled = steps_since_low >= _PATIENCE_STEPS or seconds - seconds_at_low >= _PATIENCE_SECONDS
            if settled or seconds >= _LONGEST_DRAIN_SECONDS:
                return

    def time(self, length: Length) -> Steps[dict[str, Any]]:
        while self.steps < length.lead_in and self._has_steps_to_spare():
            yield from self._step()
        untimed = self.steps
        start = time.monotonic() + self._clock.unfinished_steps() * self._pace
        while self.steps < min(untimed + length.at_least, self._room):
            yield from self._step()
        last = min(untimed + length.at_most, self._room)
        while self.steps < last and self._seconds_since(start) < length.seconds:
            yield from self._step()
        times = self._clock.stop()
        self._check_outputs()
        return {
            "first_step": self._steps_before + untimed + 1,
            "seconds": times.seconds[untimed:],
            "queued": times.queued[untimed:],
            "waited": sum(times.waited[untimed:]),
        }

    def _check_outputs(self) -> None:
        # A copy is made on the current stream, so it may have come before work on another.
        if self._clock.followed_all_work:
            for number, returned in self._kept.items():
                outputs.checked(returned, number)
        outputs.checked(self._returned, self._steps_before + self.steps)
