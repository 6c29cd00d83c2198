"""Statistics of one benchmark's samples."""

import math
import statistics
from collections.abc import Sequence

from stepbench.core import stalls, units

_PARTS = 10
_STALLS_MATTER = 0.03
_WIDE_INTERVAL = 0.05
_DRIFT = 0.10


def _chance_of_heads(heads: int, tosses: int) -> float:
    # In logarithms: exact binomials take minutes for a gate's many samples.
    ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    return math.exp(ways - tosses * math.log(2))


def median_interval(samples: Sequence[float], confidence: float = 0.95) -> tuple[float, float] | None:
    """From order statistics, so for any distribution. None where there are too few samples (6 for 95%)."""
    n, tail, rank = len(samples), 0.0, 0
    while 2 * (tail := tail + _chance_of_heads(rank, n)) <= 1 - confidence:
        rank += 1
    ordered = sorted(samples)
    return (ordered[rank - 1], ordered[n - rank]) if rank else None


def _part_means(samples: Sequence[float], period: int = 1) -> list[float]:
    """Neighbouring steps are alike, so a mean's error is told from a few long parts, of whole periods."""
    length = period * max(len(samples) // period // _PARTS, 1)
    starts = range(len(samples) % length, len(samples), length)
    return [statistics.fmean(samples[start : start + length]) for start in starts]


def standard_error(samples: Sequence[float]) -> float:
    """Of the mean."""
    parts = _part_means(samples)
    return statistics.stdev(parts) / math.sqrt(len(parts)) if len(parts) > 1 else math.inf


def student_reach(values: Sequence[float], confidence: float = 0.95) -> float:
    """How far their mean may be off, if they are independent and their number was fixed beforehand."""
    from scipy.special import stdtrit  # slow to import

    quantile = float(stdtrit(len(values) - 1, (1 + confidence) / 2))
    return quantile * statistics.stdev(values) / math.sqrt(len(values))


def mean_interval(
    samples: Sequence[float], period: int = 1, confidence: float = 0.95
) -> tuple[float, float] | None:
    """None for fewer than four steps, or fewer than two periods."""
    parts = _part_means(samples, period)
    if len(samples) < 4 or len(parts) < 2:
        return None
    reach = student_reach(parts, confidence)
    mean = statistics.fmean(samples)
    return max(mean - reach, 0), mean + reach


def stalls_matter(samples: Sequence[float]) -> bool:
    return stalls.stalled_share(samples) > _STALLS_MATTER


def doubts(samples: Sequence[float], period: stalls.Period | None = None) -> list[str]:
    """Why the mean of these samples may not stand for the step."""
    interval = mean_interval(samples, period.steps if period else 1)
    if interval is None:
        return [f"{len(samples)} sample(s) are too few for an interval"]
    found = []
    reach = interval[1] / statistics.fmean(samples) - 1
    if reach > _WIDE_INTERVAL:
        found.append(f"the samples spread widely: the mean is known only to ±{reach:.0%}")
    half = len(samples) // 2
    drift = statistics.median(samples[half:]) / statistics.median(samples[:half]) - 1
    if half >= 5 and abs(drift) > _DRIFT and not period:
        found.append(f"the step time drifted by {drift:+.0%} from the first half of the run to the second")
    if not period and stalls_matter(samples):
        found.append(describe_stalls(samples))
    return found


def describe_stalls(samples: Sequence[float]) -> str:
    extras = stalls.stalls(samples)
    longer = units.duration(statistics.fmean(extras))
    return f"{len(extras)} of {len(samples):,} steps stall, by {longer} on average, with no regular period"
