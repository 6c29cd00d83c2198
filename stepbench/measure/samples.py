"""The steps that one worker has timed."""

import statistics
from dataclasses import dataclass, field
from typing import Any

from stepbench.core import stalls

_MOST_REFILLING_SECONDS = 0.003  # of a core's caches. What takes longer is the step's own doing.


@dataclass
class Samples:
    seconds: list[float] = field(default_factory=list)
    queued: list[float] = field(default_factory=list)
    """For each step, the seconds that other programs held its core. Empty where that cannot be told."""
    waited: float = 0
    """On a CPU, the seconds of all steps in which their thread slept, as for a batch or a file."""
    stretches: list[tuple[int, int]] = field(default_factory=list)
    """For each run of consecutive steps, the number of its first and how many there are."""
    cold: list[int] = field(default_factory=list)
    """The places in `seconds` of the steps that came straight after another side's, with no lead-in."""

    def add(self, turn: dict[str, Any], after_another: bool = False) -> None:
        """Take in what the worker's `time_steps` returned."""
        first, count = turn["first_step"], len(turn["seconds"])
        if self.stretches and sum(self.stretches[-1]) == first:
            first, before = self.stretches.pop()
            count += before
            if after_another:
                self.cold.append(len(self.seconds))
        self.stretches.append((first, count))
        self.seconds += turn["seconds"]
        self.queued += turn["queued"]
        self.waited += turn["waited"]

    def own_seconds(self) -> list[float]:
        if not self.queued:
            return self.seconds
        return [seconds - queued for seconds, queued in zip(self.seconds, self.queued, strict=True)]

    def warm_seconds(self) -> list[float]:
        """Less what cold steps typically lose to emptied caches, which would pass for a regular stall."""
        seconds = list(self.own_seconds())
        if self.cold:
            typical = statistics.median_low(seconds)
            loss = statistics.median_low(seconds[place] for place in self.cold) - typical
            if 0 < loss <= _MOST_REFILLING_SECONDS:
                for place in self.cold:
                    seconds[place] -= loss
        return seconds

    @property
    def consecutive_steps(self) -> int:
        return max((count for _, count in self.stretches), default=len(self.seconds))

    def numbers(self) -> list[int]:
        """Each step's place among all that the worker took."""
        return [number for first, count in self.stretches for number in range(first, first + count)]

    def period(self) -> stalls.Period | None:
        return stalls.find_period(self.warm_seconds(), self.numbers())

    def stalled_share(self) -> float:
        return stalls.stalled_share(self.warm_seconds())

    def rare_share(self, period: stalls.Period | None) -> float:
        return stalls.rare_share(self.warm_seconds(), period)

    def counted(self, seconds: list[float], period: int) -> list[float]:
        """Of `seconds`, which is one value a step, whole periods if the steps were consecutive."""
        if len(self.stretches) > 1:
            return seconds
        return stalls.whole_periods(seconds, period)

    def mean(self, period: int = 1) -> float:
        return statistics.fmean(self.counted(self.own_seconds(), period))
