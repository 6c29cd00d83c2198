"""How long pairs must be. Short turns cancel drift, and long ones see loaders and rare costs."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from stepbench.compare.comparison import Comparison, Observed, Pair
from stepbench.core import stats
from stepbench.core.stalls import Period

ROLES = ("base", "head")
LOOK_SECONDS = 5.0
_STEPS_A_SECOND = 44  # so that the default look holds a cost that comes once in 200 steps
_LONGEST_SCALE = 4
_SMALLEST_BAR = 0.005
_OF_THE_DIFFERENCE = 0.1


@dataclass(frozen=True)
class Look:
    """A long run of one side ends with the first of these."""

    steps: int
    seconds: float

    @classmethod
    def of(cls, seconds: float) -> "Look":
        return cls(math.ceil(_STEPS_A_SECOND * seconds), seconds)


def seeks_a_period(comparison: Comparison) -> bool:
    """A stall has to come twice in one worker to show its period, so pairs then get longer."""
    long = comparison.long_pairs()
    unexplained = sum(_has_unexplained_stalls(comparison, pair) for pair in long)
    return bool(comparison.only_long) and 2 * unexplained >= len(long)


def _scale_to_stall_again(run: Observed, first: Look) -> float:
    """Of the first look. What a loop does at its n-th step, it mostly does again at step 2n."""
    if not (run.stretches and run.stalled_share()):
        return 0
    stall, number = max(zip(run.own_seconds(), run.numbers(), strict=True))
    seconds = 2 * (number * statistics.median(run.seconds) + stall)
    return max(2 * number / first.steps, seconds / first.seconds)


def next_look(comparison: Comparison, first: Look) -> Look | None:
    """How long the next pair must be. None for a short one."""
    if not comparison.pairs:
        return first
    if not comparison.only_long:
        return None
    if seeks_a_period(comparison):
        long = comparison.long_pairs()
        scales = [_scale_to_stall_again(getattr(long[0], role), first) for role in ROLES]
        scale = min(max(2 ** len(long), *scales), _LONGEST_SCALE)
        return Look(math.ceil(first.steps * scale), first.seconds * scale)
    if comparison.period is None:
        return first
    steps = comparison.period.steps
    pace = max(comparison.step_seconds(role) or 0 for role in ROLES)
    wanted = min(first.steps, first.seconds / pace) / 2
    return Look(steps * math.ceil(wanted / steps), math.inf)


def _has_unexplained_stalls(comparison: Comparison, pair: Pair) -> bool:
    shares = [getattr(pair, role).rare_share(getattr(comparison, role).period) for role in ROLES]
    return max(shares) > _SMALLEST_BAR


def _stalls(pair: Pair, bar: float) -> bool:
    return max(pair.base.stalled_share(), pair.head.stalled_share()) > bar


def _mostly_stall(pairs: Sequence[Pair], bar: float) -> bool:
    """What is the code's doing comes again, and a hiccup of the machine does not."""
    return bool(pairs) and 2 * sum(_stalls(pair, bar) for pair in pairs) >= len(pairs)


def _shows(observed: Observed, period: Period) -> bool:
    seconds = observed.warm_seconds()
    return max(seconds) - statistics.median_low(seconds) > period.extra_seconds / 2


def find_period(runs: Sequence[Observed]) -> Period | None:
    """Of one side, the longest. It must show in nearly every worker that ran for that long."""
    found = [period for period in (observed.period() for observed in runs) if period]
    for steps in sorted({period.steps for period in found}, reverse=True):
        period = Period(steps, statistics.median(p.extra_seconds for p in found if p.steps == steps))
        enough = [observed for observed in runs if observed.consecutive_steps >= steps]
        thrice = [observed for observed in runs if observed.consecutive_steps >= 3 * steps]
        regular = 2 * sum(p.steps == steps for p in found) >= len(thrice)
        if regular and 4 * sum(_shows(observed, period) for observed in enough) >= 3 * len(enough):
            return period
    return None


def _waits_more(long: Observed, short: Observed, bar: float) -> bool:
    """On a CPU a step's speed drifts, and how long it waits does not."""
    more = long.waited / len(long.seconds) - short.waited / len(short.seconds)
    return more > bar * long.mean()


def _turns_mislead(look: Pair, turns: Pair, on_gpu: bool, bar: float) -> bool:
    if not on_gpu:
        return _waits_more(look.base, turns.base, bar) or _waits_more(look.head, turns.head, bar)
    runs = (look.base, look.head, turns.base, turns.head)
    error = math.hypot(*(stats.standard_error(run.seconds) / run.mean() for run in runs))
    if abs(look.log_ratio() - turns.log_ratio()) > max(bar, 3 * error):
        return True
    # Both sides may be flattered alike. A card also slows by a few per cent as it heats.
    return look.base.mean() / turns.base.mean() > 1.1 + 3 * error


def _why_only_long(comparison: Comparison, bar: float) -> str:
    on_gpu = comparison.head.device.get("type") == "cuda"
    long = comparison.long_pairs()
    if not long:
        return ""
    if comparison.look and _turns_mislead(comparison.look, comparison.pairs[0], on_gpu, bar):
        return "short turns gave other times than steady training, as they do when a loader catches up"
    period = comparison.period
    costly = period and period.extra_seconds / period.steps > bar * long[0].head.mean()
    # Beside a large difference between the sides, a few stalls change little.
    if costly or _mostly_stall(long, max(bar, _OF_THE_DIFFERENCE * abs(long[0].log_ratio()))):
        return "some steps take far longer than the rest"
    # A full launch queue hides a pause of the host, and a short turn does not fill it.
    short = [pair for pair in comparison.pairs if not pair.long]
    if on_gpu and len(short) > 1 and _mostly_stall(short, bar):
        return "short turns show pauses of the host that steady training hides"
    return ""


def review(comparison: Comparison, threshold: float) -> None:
    """After a new pair: find each side's period, and decide whether short pairs can be trusted."""
    pairs = [pair for pair in (comparison.look, *comparison.pairs) if pair]
    for role in ROLES:
        runs = [getattr(pair, role) for pair in pairs]
        result = getattr(comparison, role)
        result.period = find_period(runs)
        result.consecutive_steps = max(observed.consecutive_steps for observed in runs)
    comparison.only_long = _why_only_long(comparison, max(threshold / 2, _SMALLEST_BAR))
    for role in ROLES:
        runs = [getattr(pair, role) for pair in comparison.counted_pairs()]
        counted = [observed.counted(observed.seconds, comparison.period_steps(role)) for observed in runs]
        getattr(comparison, role).seconds = [seconds for steps in counted for seconds in steps]
