"""What a paired comparison has measured, as it is stored."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any, Literal

from stepbench.compare import sequential
from stepbench.compare.weights import Movement
from stepbench.core.diagnosis import Diagnosis
from stepbench.core.record import Result
from stepbench.core.stalls import Period
from stepbench.measure.samples import Samples


@dataclass
class Observed(Samples):
    """All that one worker gave. The costly checks are made in some pairs only, and are None in the rest."""

    outputs: list[Any] = field(default_factory=list)
    weights: list[Movement] | None = None
    peak_bytes: int = 0
    host_bytes: int = 0
    """An equal share of what its round's workers took of the host's free memory."""
    set_up_bytes: int | None = None
    """What its allocator held of a card before the first step. A script's set-up takes that step in."""
    growth: dict[str, int] | None = None
    """Bytes a step by which the memory of the `host` or the `card` kept growing."""
    sync_sites: dict[str, float] | None = None
    sync_steps: int = 1
    syncs_seen_once: list[str] = field(default_factory=list)


@dataclass
class Pair:
    base: Observed
    head: Observed
    block: int
    """Steps of each side in one ABBA block, or 0 where each took one uninterrupted stretch."""
    wall_seconds: float = 0
    long: bool = False
    """Whether it ran for long enough to meet rare costs."""

    def log_ratio(self, base_period: int = 1, head_period: int = 1) -> float:
        """Of head's time a step over base's, from total times."""
        return math.log(self.head.mean(head_period) / self.base.mean(base_period))

    def block_log_ratios(self) -> list[float]:
        return sequential.block_log_ratios(self.base.own_seconds(), self.head.own_seconds(), self.block)


@dataclass
class Comparison:
    """`base` and `head` hold each side's status, what its first worker reported, and its counted steps."""

    base: Result
    head: Result
    pairs: list[Pair] = field(default_factory=list)
    alternation: Literal["steps", "processes"] = "steps"
    operator_seconds: dict[str, dict[str, float]] = field(default_factory=dict)
    diagnoses: dict[str, Diagnosis] = field(default_factory=dict)
    """Of base and head, once head has looked slower."""
    diagnosis_error: str = ""
    look: Pair | None = None
    """One uninterrupted stretch of each side, by the first pair's workers, where turns interrupt them."""
    only_long: str = ""
    """Why short pairs would mislead, if so. Then the long ones alone count."""

    @property
    def measurable(self) -> bool:
        """False after a failure, and for a quantity, which needs no pairs."""
        return all(result.status == "ok" and result.value is None for result in (self.base, self.head))

    @property
    def period(self) -> Period | None:
        """The longer of the two sides' periods."""
        periods = [result.period for result in (self.base, self.head) if result.period]
        return max(periods, key=lambda period: period.steps, default=None)

    def period_steps(self, role: str) -> int:
        """A side with no period is cut like the other, so that both meet the same machine."""
        period = getattr(self, role).period or self.period
        return period.steps if period else 1

    def long_pairs(self) -> list[Pair]:
        return [pair for pair in (self.look, *self.pairs) if pair and pair.long]

    def counted_pairs(self) -> list[Pair]:
        """Those that the ratio rests on."""
        if not self.only_long:
            return self.pairs
        needed = self.period.steps if self.period else 1
        whole = [pair for pair in self.long_pairs() if _steps(pair) >= needed]
        return whole or self.long_pairs()

    def log_ratios(self) -> list[float]:
        """One a pair, since a process has a speed of its own that its steps all share."""
        periods = self.period_steps("base"), self.period_steps("head")
        return [pair.log_ratio(*periods) for pair in self.counted_pairs()]

    def step_seconds(self, role: str) -> float | None:
        """The time of `base` or `head`, such that the two give `ratio`."""
        means = [getattr(pair, role).mean(self.period_steps(role)) for pair in self.counted_pairs()]
        return statistics.geometric_mean(means) if means else None

    def ratio(self) -> float | None:
        """Head's time over base's."""
        return math.exp(statistics.fmean(self.log_ratios())) if self.pairs else None

    def interval(self, alpha: float) -> tuple[float, float] | None:
        return sequential.ratio_interval(self.log_ratios(), alpha)


def _steps(pair: Pair) -> int:
    return min(len(pair.base.seconds), len(pair.head.seconds))
