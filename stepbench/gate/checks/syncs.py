"""Whether head's host waits for the device more often."""

from stepbench.compare import growth
from stepbench.compare.comparison import Observed
from stepbench.core import units
from stepbench.gate.checks.line import Line
from stepbench.gate.record import Case

_ROUNDING = 1e-9


def _rates(observed: Observed) -> dict[str, float]:
    return observed.sync_sites or {}


def _total(observed: Observed) -> float:
    return sum(_rates(observed).values())


def _at_least(observed: Observed) -> float:
    """A line that synced once may never do so again."""
    return sum(rate for site, rate in _rates(observed).items() if site not in observed.syncs_seen_once)


def _at_most(observed: Observed) -> float:
    """A line that syncs now and then may have been about to do so once more."""
    total = _total(observed)
    for site, rate in _rates(observed).items():
        if site in observed.syncs_seen_once:
            total += rate
        elif rate % 1:
            total += 1 / observed.sync_steps
    return total


def _located(case: Case, site: str) -> str:
    return f"{site}  {case.source('head', site)}".rstrip()


def check(case: Case) -> Line:
    watched = [pair for pair in case.pairs if pair.head.sync_sites is not None]
    if not watched:
        return Line("syncs", "note", "not counted")
    # Where the count varies from run to run, only an increase in every run counts.
    base = max((pair.base for pair in watched), key=_at_most)
    head = min((pair.head for pair in watched), key=_at_least)
    text = f"{units.decimal(_total(base))} -> {units.decimal(_total(head))} host syncs a step"
    text += f", in {head.sync_steps:,} step(s)"
    added = growth.sync_lines(_rates(base), _rates(head), case.source)
    if _at_least(head) > _at_most(base) + _ROUNDING:
        details = [f"+{units.decimal(rate)} at {_located(case, site)}" for site, rate in added.items()]
        return Line("syncs", "regression", text, details)
    once = [_located(case, site) for site in head.syncs_seen_once if site in added]
    if once:
        return Line("syncs", "note", f"{text}; these lines synced once, too seldom to judge", once)
    if not _rates(head) and not any(case.head.counts.values()):
        return Line("syncs", "note", "not seen: no PyTorch operator was seen in the measured process")
    return Line("syncs", "pass", text)
