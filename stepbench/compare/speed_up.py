"""One variant's speed-up over another, from their turns, with its interval."""

import math
import statistics
from collections.abc import Sequence

from stepbench.compare.sequential import FEWEST_PAIRS
from stepbench.core import stats
from stepbench.core.record import Result, SpeedUp


def _interval(ratio: float, log_ratios: Sequence[float]) -> tuple[float, float] | None:
    """Student's: unlike the gate, a run does not stop when it likes what it sees."""
    if len(log_ratios) < FEWEST_PAIRS:
        return None
    factor = math.exp(stats.student_reach(log_ratios))
    return ratio / factor, ratio * factor


def speed_up(first: Result, other: Result) -> SpeedUp | None:
    """`other`'s items a second over `first`'s. None unless they were timed in turns."""
    if not (first.turns and other.turns and first.mean and other.mean):
        return None
    work = (other.items or 1) / (first.items or 1)
    later = zip(first.turns[1:], other.turns[1:], strict=True)
    by_pair = [math.log(first.mean / other.mean)]
    by_pair += [math.log(sum(ours) / sum(theirs)) for ours, theirs in later]
    if len(by_pair) >= FEWEST_PAIRS:
        ratio = work * math.exp(statistics.fmean(by_pair))
        return SpeedUp(first.name, ratio, _interval(ratio, by_pair), len(by_pair))
    # The ratio is of total times, and the turns say how far it may be off. That allows for drift, and not
    # for the speed that each process has of its own.
    ratio = work * first.mean / other.mean
    by_turn = [math.log(ours / theirs) for ours, theirs in zip(first.turns[0], other.turns[0], strict=True)]
    return SpeedUp(first.name, ratio, _interval(ratio, by_turn), 1)
