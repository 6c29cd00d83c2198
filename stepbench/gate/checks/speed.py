"""Whether head takes longer than base."""

import math
import statistics
from dataclasses import dataclass

from stepbench.compare import growth, sequential
from stepbench.core import stats, units
from stepbench.gate.causes import ranking
from stepbench.gate.checks.line import Line
from stepbench.gate.record import Case

Interval = tuple[float, float]


@dataclass(frozen=True)
class Speed:
    """The line, and the figures that it rests on."""

    line: Line
    ratio: float | None = None
    interval: Interval | None = None
    ratio_per_item: float | None = None


def decide(interval: Interval | None, threshold: float) -> str:
    if interval is None:
        return "inconclusive"
    low, high = interval
    if low > 1 + threshold:
        return "regression"
    if high <= 1 + threshold:
        return "pass"
    return "inconclusive"


def _format_1_log_ratios(case: Case, alpha: float) -> list[float]:
    """A stored gate keeps its verdict: that of the typical step, unless total times spoke against it."""
    typical = [statistics.median(pair.block_log_ratios()) for pair in case.pairs]
    totals = case.log_ratios()
    threshold = case.limits.threshold
    by_typical = decide(sequential.ratio_interval(typical, alpha), threshold)
    by_totals = decide(sequential.ratio_interval(totals, alpha), threshold)
    always_slower = min(totals) > math.log1p(threshold)
    if by_typical != "regression" and (by_totals == "regression" or (by_typical == "pass" and always_slower)):
        return totals
    return typical


def _ratio(case: Case, alpha: float) -> tuple[float, Interval | None]:
    log_ratios = case.log_ratios()
    if case.head.timing == "single steps":
        log_ratios = _format_1_log_ratios(case, alpha)
    return math.exp(statistics.fmean(log_ratios)), sequential.ratio_interval(log_ratios, alpha)


def _evidence(case: Case) -> str:
    text = f"{len(case.counted_pairs())} pair(s)"
    if case.alternation == "processes":
        text += " of whole processes in turn, since two copies do not fit in memory"
    if case.base.consecutive_steps and case.head.consecutive_steps:
        text += f"; saw {min(case.base.consecutive_steps, case.head.consecutive_steps):,} consecutive steps"
    return text


def _rare_costs(case: Case) -> list[str]:
    found = []
    for role in ("head", "base"):
        period = getattr(case, role).period
        runs = [getattr(pair, role).warm_seconds() for pair in case.counted_pairs()]
        seconds = [step for run in runs for step in run]
        if period:
            found.append(f"on {role}, {period}")
        elif case.only_long and stats.stalls_matter(seconds):
            found.append(f"on {role}, {stats.describe_stalls(seconds)}")
    if case.only_long:
        found.append(f"only long runs were counted: {case.only_long}")
    return found


def _grown_operators(case: Case, longer: float) -> list[str]:
    base = case.operator_seconds.get("base", {})
    head = case.operator_seconds.get("head", {})
    return growth.operators(base, head, least=0.1 * longer)


def time(case: Case, alpha: float) -> Speed:
    if not case.pairs:
        return Speed(Line("time", "inconclusive", "not measured"))
    ratio, interval = _ratio(case, alpha)
    threshold = case.limits.threshold
    status = decide(interval, threshold)
    text = f"{units.change(ratio)} ({units.span(interval)}); threshold {units.percent(threshold)}"
    details = _rare_costs(case)
    if status == "regression":
        operators = _grown_operators(case, (ratio - 1) * (case.base.step_seconds or 0))
        details = [*ranking.likely(case), *details, *operators] or ["no cause was found"]
    return Speed(Line("time", status, f"{text}; {_evidence(case)}", details), ratio, interval)


def time_per_item(case: Case, alpha: float) -> Speed | None:
    """For sides that do different work, which are shown and not judged."""
    if not (case.pairs and case.base.items and case.head.items) or case.base.unit != case.head.unit:
        return None
    ratio, interval = _ratio(case, alpha)
    work = case.head.items / case.base.items
    per_item = (interval[0] / work, interval[1] / work) if interval else None
    text = f"{units.change(ratio / work)} per {case.head.unit} ({units.span(per_item)})"
    text += f", {units.change(ratio)} a step; {_evidence(case)}"
    return Speed(Line("time", "note", text), ratio, interval, ratio / work)


def quantity(case: Case, before: float, after: float) -> Speed:
    threshold = case.limits.threshold
    status = "regression" if after > before + threshold * abs(before) else "pass"
    text = f"{units.count(before)} -> {units.count(after)} {case.head.unit}"
    line = Line("value", status, f"{text}; threshold {units.percent(threshold)}")
    if before <= 0:
        return Speed(line)
    ratio = after / before
    return Speed(line, ratio, (ratio, ratio) if ratio else None)
