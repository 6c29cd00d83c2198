"""Host syncs as a rate, so that it does not matter on which steps a log is written."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from stepbench.measure.live import LiveSide, ask_each

_MOST_STEPS = 110  # sees what is logged in every hundredth step
_LONGER = 4


@dataclass(frozen=True)
class SyncRates:
    sites: dict[str, float]
    """Syncs a step by source line, the most first."""
    steps: int
    seen_once: list[str]
    """The lines that synced in one step alone, whose rate is therefore not known."""


def rate(counts: Sequence[int]) -> float:
    """Over whole periods where the line syncs every so many steps, as the ends would skew it."""
    active = [step for step, count in enumerate(counts) if count]
    longest_gap = max((later - earlier for earlier, later in pairwise(active)), default=0)
    first, last = active[0], active[-1]
    if longest_gap > 1 and max(first + 1, len(counts) - last) <= longest_gap:
        counts = counts[first:last]
    exact = sum(counts) / len(counts)
    return int(exact) if exact.is_integer() else exact


def from_counts(by_step: dict[str, list[int]], steps: int) -> SyncRates:
    rates = {site: rate(counts) for site, counts in by_step.items()}
    once = [site for site, counts in by_step.items() if steps > 1 and counts.count(0) == steps - 1]
    return SyncRates(dict(sorted(rates.items(), key=lambda item: -item[1])), steps, once)


def _count(steps: Mapping[LiveSide, int], method: str) -> list[SyncRates]:
    counts = ask_each(method, {live: {"steps": count} for live, count in steps.items()})
    taken = [int(min(count, live.worker.longest_run)) for live, count in steps.items()]
    return [from_counts(*both) for both in zip(counts, taken, strict=True)]


def watch(steps: Mapping[LiveSide, int], method: str = "count_syncs") -> list[SyncRates]:
    """So many steps of each side, and more of them if any line's rate is still unknown."""
    steps = {live: min(count, _MOST_STEPS) for live, count in steps.items()}
    found = _count(steps, method)
    if any(rates.seen_once for rates in found):
        return _count({live: count * _LONGER for live, count in steps.items()}, method)
    return found
