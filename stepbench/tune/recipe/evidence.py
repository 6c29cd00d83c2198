"""The paired comparisons made so far, and what they say about any combination."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from stepbench.compare import equivalence, weights
from stepbench.compare.comparison import Comparison, Observed
from stepbench.core.record import Result
from stepbench.tune.recipe.switches import PLAIN, Combination
from stepbench.tune.sweep import memory_needed

ALPHA = 0.05
SMALLEST_GAIN = 1.01
MOST_PAIRS = 8
_FAR_SLOWER = 0.5  # no pair errs by that much, and such a side's pairs take the longest

Question = tuple[Combination, Combination]
"""A base, and the head that is compared with it."""


@dataclass(frozen=True)
class Gain:
    speed_up: float
    interval: tuple[float, float] | None
    pairs: int

    @property
    def settled(self) -> bool:
        """Whether more pairs are of no use: it surely gains, or surely gains too little, or is too noisy."""
        if self.speed_up < _FAR_SLOWER or self.pairs >= MOST_PAIRS:
            return True
        if self.interval is None:
            return False
        low, high = self.interval
        return low > 1 or high < SMALLEST_GAIN

    @property
    def pays(self) -> bool:
        """Until it is settled, by the estimate alone."""
        sure = self.interval is not None and self.interval[0] > 1
        return self.speed_up >= SMALLEST_GAIN and (sure or not self.settled)


def _warming(result: Result) -> float:
    """How much longer the untimed steps took than as many timed ones."""
    untimed = [result.first_step_seconds or 0, *result.warmup_seconds]
    return sum(untimed) - len(untimed) * (result.step_seconds or 0)


def _starting(result: Result) -> float:
    if result.script:  # whose first step is timed from the command's start
        return _warming(result) - (result.setup_seconds or 0)
    return (result.setup_seconds or 0) + _warming(result)


def _extra_start_of_script(base: Result, head: Result) -> float:
    """No switch touches a script's imports and loading, whose time varies by seconds."""
    if base.setup_seconds is None or head.setup_seconds is None:
        return _warming(head) - _warming(base)
    return _starting(head) - _starting(base)


@dataclass
class Evidence:
    tolerance: float
    comparisons: dict[Question, Comparison] = field(default_factory=dict)
    """In the order in which they were begun."""
    yardstick: list[Observed] = field(default_factory=list)
    """Runs of the plain step that differ from it by chance alone. As much is allowed to any combination."""
    _weighed: dict[object, weights.Finding | None] = field(default_factory=dict)

    @property
    def pairs(self) -> int:
        return sum(len(comparison.pairs) for comparison in self.comparisons.values())

    def _sides(self, combination: Combination) -> Iterator[tuple[Result, list[Observed]]]:
        for question, comparison in self.comparisons.items():
            for side, role in zip(question, ("base", "head"), strict=True):
                if side == combination:
                    yield getattr(comparison, role), [getattr(pair, role) for pair in comparison.pairs]

    def results(self, combination: Combination) -> list[Result]:
        return [result for result, runs in self._sides(combination) if runs]

    def failure(self, combination: Combination) -> Result | None:
        for result, _ in self._sides(combination):
            if result.status != "ok":
                return result
        return None

    def gain(self, base: Combination, head: Combination) -> Gain | None:
        """Head's items a second over base's."""
        comparison = self.comparisons.get((base, head))
        if comparison is None or not comparison.measurable:
            return None
        ratio = comparison.ratio()
        if ratio is None:
            return None
        work = (comparison.head.items or 1) / (comparison.base.items or 1)
        interval = comparison.interval(ALPHA)
        if interval:
            shortest, longest = interval
            interval = (work / longest, work / shortest)
        return Gain(work / ratio, interval, len(comparison.counted_pairs()))

    def memory(self, combination: Combination) -> int | None:
        return max(filter(None, map(memory_needed, self.results(combination))), default=None)

    def watts(self, combination: Combination) -> float | None:
        return next((result.watts for result in self.results(combination) if result.watts), None)

    def joules(self, base: Combination, head: Combination) -> tuple[float | None, float | None]:
        """Of one step of each, at the pace that they had in their comparison."""
        comparison = self.comparisons[base, head]
        found = []
        for role, side in (("base", base), ("head", head)):
            watts, seconds = self.watts(side), comparison.step_seconds(role)
            found.append(watts * seconds if watts and seconds else None)
        return found[0], found[1]

    def _outputs(self, combination: Combination) -> list[list[Any]]:
        """Those of each worker that ran it."""
        return [run.outputs for _, runs in self._sides(combination) for run in runs]

    def difference(self, combination: Combination) -> equivalence.Difference | None:
        """The worst against the plain step, so that small changes cannot add up. None if nothing is known."""
        plain = self._outputs(PLAIN)
        own = self._outputs(combination)
        if not (plain and own):
            return None
        by_chance = [run.outputs for run in self.yardstick]
        worst_first = equivalence.differences(plain, own, self.tolerance, by_chance)
        return next(iter(worst_first), None)

    def movements(self, combination: Combination) -> list[list[weights.Movement]]:
        """Those of each worker that ran it, once, though several comparisons may hold it."""
        runs = (run for _, runs in self._sides(combination) for run in runs)
        return list({id(run): run.weights for run in runs if run.weights is not None}.values())

    def _moved(self, combination: Combination) -> weights.Finding | None:
        plain = self.movements(PLAIN)
        own = self.movements(combination)
        if not (plain and own):
            return None
        key = combination, len(plain), len(own)
        if key not in self._weighed:  # the search asks again and again
            by_chance = [run.weights for run in self.yardstick if run.weights]
            self._weighed[key] = weights.compare(plain + by_chance, own, self.tolerance)
        return self._weighed[key]

    def was_checked(self, combination: Combination) -> bool:
        return bool(self.difference(combination) or self._moved(combination))

    def change(self, combination: Combination) -> str | None:
        """How its results differ from the plain step's, if they do."""
        difference = self.difference(combination)
        if difference and difference.changed:
            return str(difference)
        moved = self._moved(combination)
        if moved and moved.changed:
            return f"{moved.text} ({moved.details[0]})"
        return None

    def sound(self, combination: Combination) -> bool:
        """It has neither failed nor changed the results."""
        return not self.failure(combination) and not self.change(combination)

    def compile_seconds(self, base: Combination, head: Combination, cold: Collection[Question] = ()) -> float:
        """Head's extra time before its steps are at speed.

        A stored comparison may have reused the caches of a `cold` one, so those count too. No others do:
        they may have compiled in a shared round.
        """
        asked = [
            question for question in ((base, head), *cold) if question[1] == head and self.gain(*question)
        ]
        before = self.results(base)
        after = max((self.comparisons[question].head for question in asked), key=_starting)
        if after.script:
            return max(_extra_start_of_script(before[0], after), 0)
        # Set-up is mostly imports, whose time varies by seconds, so only what exceeds base's slowest counts.
        set_up = (after.setup_seconds or 0) - max(result.setup_seconds or 0 for result in before)
        return max(set_up, 0) + max(_warming(after) - _warming(before[0]), 0)

    def steps_to_repay(
        self, base: Combination, head: Combination, cold: Collection[Question] = ()
    ) -> float | None:
        gain = self.gain(base, head)
        step = self.comparisons[base, head].head.step_seconds
        if not (gain and gain.pays and step):
            return None
        return self.compile_seconds(base, head, cold) / (step * (gain.speed_up - 1))
