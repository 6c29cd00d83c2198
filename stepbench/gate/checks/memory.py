"""Whether head needs more memory at its peak, or more with every step."""

import statistics

from stepbench.compare.sequential import FEWEST_PAIRS
from stepbench.core import units
from stepbench.gate.checks.line import Line
from stepbench.gate.record import Case
from stepbench.measure.leaks import SMALLEST_LEAK

_WORSE_THAN_BASE = 1.5  # where base leaks too
_RESIDENT_SPREAD = 100 << 20  # two processes of one commit have peaked 53 MiB apart


def _leaks(case: Case) -> tuple[list[str], list[str]]:
    """What grows on head alone, and what grows on base as well."""
    new: list[str] = []
    old: list[str] = []
    watched = next((pair for pair in case.pairs if pair.head.growth is not None), None)
    if watched is None:
        return new, old
    for place, after in (watched.head.growth or {}).items():
        if after < SMALLEST_LEAK:
            continue
        before = (watched.base.growth or {}).get(place, 0)
        text = f"the {place}'s memory grows by {after:,} bytes a step (base: {before:,})"
        if after >= max(_WORSE_THAN_BASE * before, before + SMALLEST_LEAK):
            new.append(text)
        else:
            old.append(text)
    return new, old


def check(case: Case) -> Line:
    threshold = case.limits.memory_threshold
    base = statistics.median(pair.base.peak_bytes for pair in case.pairs)
    head = statistics.median(pair.head.peak_bytes for pair in case.pairs)
    text = f"{units.size(base)} -> {units.size(head)} at the peak; threshold {units.percent(threshold)}"
    new_leaks, old_leaks = _leaks(case)
    if new_leaks:
        return Line("memory", "regression", f"a leak: {' and '.join(new_leaks)}; {text}", old_leaks)
    # A process's resident size varies a little, so every pair has to agree on the direction.
    always_more = all(pair.head.peak_bytes > pair.base.peak_bytes for pair in case.pairs)
    excess = head - base * (1 + threshold)
    if not (always_more and excess > 0):
        return Line("memory", "pass", text, old_leaks)
    is_resident_size = case.head.device.get("type") != "cuda"
    if is_resident_size and len(case.pairs) < FEWEST_PAIRS and excess < _RESIDENT_SPREAD:
        return Line("memory", "inconclusive", f"{text}; too few pairs to tell that from chance", old_leaks)
    return Line("memory", "regression", text, old_leaks)
