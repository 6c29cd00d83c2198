"""Measures two commits against each other until each benchmark is decided or the budget is spent."""

import dataclasses
import linecache
import time
from collections.abc import Callable, Iterable
from pathlib import Path

from stepbench.compare import room, threads
from stepbench.compare.lengths import LOOK_SECONDS, ROLES
from stepbench.compare.paired import Comparer
from stepbench.compare.rounds import Participant
from stepbench.compare.sequential import FEWEST_PAIRS
from stepbench.compare.turns import Sides
from stepbench.core import workload
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.gate import verdict
from stepbench.gate.checks import syncs
from stepbench.gate.preparing import Prepared, refuse_nothing
from stepbench.gate.record import Case, Gate
from stepbench.measure.single import measure, note_failure
from stepbench.measure.timing import Schedule
from stepbench.process.launcher import start_worker
from stepbench.process.worker import WorkerError
from stepbench.source import hunks

SECONDS_A_BENCHMARK = 180
_REPEATED_CHECKS = frozenset(["weights", "syncs"])


def _budget(prepared: Prepared) -> float:
    return prepared.request.budget or SECONDS_A_BENCHMARK * max(prepared.gate.timed, 1)


def _look_seconds(prepared: Prepared) -> float:
    """A larger budget buys a longer look, and a very small one cannot afford the usual."""
    each = _budget(prepared) / max(prepared.gate.timed, 1)
    return min(LOOK_SECONDS * max(each / SECONDS_A_BENCHMARK, 1), each / 4)


def _source_lines(checkout: Path | None, sites: Iterable[str]) -> dict[str, str]:
    lines = {}
    for site in sites:
        file, _, number = site.rpartition(":")
        if number.isdigit():
            lines[site] = linecache.getline(f"{checkout}/{file}", int(number)).strip()
    return {site: line for site, line in lines.items() if line}


def _costly_checks(case: Case) -> frozenset[str]:
    """Most are made once. Syncs can vary from run to run, so an increase is counted again."""
    wanted = {
        "operators": not case.operator_seconds,
        "weights": len(case.pairs) < FEWEST_PAIRS,
        "syncs": all(pair.head.sync_sites is None for pair in case.pairs),
        "leaks": all(pair.head.growth is None for pair in case.pairs),
    }
    if case.pairs and not case.diagnoses:
        wanted["diagnosis"] = (case.ratio() or 1) > 1 + case.limits.threshold
    if 0 < len(case.pairs) < FEWEST_PAIRS:
        wanted["syncs"] |= syncs.check(case).status == "regression"
    return frozenset(check for check, is_wanted in wanted.items() if is_wanted)


def _is_judged(prepared: Prepared, base: Result, head: Result) -> bool:
    """Of different work only the time is shown, so it needs no other check."""
    return not workload.changes(base, head, prepared.gate.given)


def _participants(prepared: Prepared, case: Case, checks: frozenset[str]) -> Sides:
    base, head = (
        Participant(
            side,
            dataclasses.replace(getattr(case, role)),
            alone=prepared.alone.get((case.name, role), "untried"),
            checks=checks,
        )
        for role, side in zip(ROLES, prepared.sides[case.name], strict=True)
    )
    return base, head


def _comparer(prepared: Prepared, case: Case) -> Comparer:
    return Comparer(
        prepared.request.schedule,
        case.limits.threshold,
        prepared.launcher,
        look_seconds=_look_seconds(prepared),
        preloads=True,
    )


def _add_pair(prepared: Prepared, case: Case) -> None:
    def threads_are_fair(base: Participant, head: Participant) -> bool:
        return case.own_threads or threads.are_set_alike(base, head)

    def once_warm(base: Participant, head: Participant) -> bool:
        if not _is_judged(prepared, base.result, head.result):
            base.checks = head.checks = frozenset()
        return threads_are_fair(base, head)

    base, head = _participants(prepared, case, _costly_checks(case))
    comparer = dataclasses.replace(_comparer(prepared, case), should_time=once_warm)
    comparer.add_pair(case, base, head)
    if case.measurable and not threads_are_fair(base, head):
        asked = prepared.request.template.threads
        case.own_threads = True
        prepared.sides[case.name] = threads.own(base, asked), threads.own(head, asked)
        _add_pair(prepared, case)
        return
    _learn(prepared, case, base, head)


def _add_later_pairs(prepared: Prepared, case: Case, count: int, at_once: int) -> None:
    checks = _costly_checks(case) if _is_judged(prepared, case.base, case.head) else frozenset()
    pairs = [_participants(prepared, case, checks)]
    pairs += [_participants(prepared, case, checks & _REPEATED_CHECKS) for _ in range(count - 1)]
    before = len(case.pairs)
    _comparer(prepared, case).add_later_pairs(case, pairs, at_once)
    if len(case.pairs) == before:
        prepared.crowded.add(case.name)
        case.head.warnings.append(f"{count} pairs that started together failed, so later ones started alone")
        return
    for base, head in pairs:
        _learn(prepared, case, base, head)


def _learn(prepared: Prepared, case: Case, base: Participant, head: Participant) -> None:
    """From a pair that has ended."""
    for role, participant in zip(ROLES, (base, head), strict=True):
        prepared.alone[case.name, role] = participant.alone
        lines = _source_lines(participant.side.project.checkout, participant.observed.sync_sites or ())
        case.sources.setdefault(role, {}).update(lines)
    before, after = base.side.project.checkout, head.side.project.checkout
    if head.diagnosis and before and after:
        case.hunks = hunks.between(before, after, {*case.base.imported, *case.head.imported})


def _set_up_only(side: Side, result: Result, schedule: Schedule) -> None:
    """A skip on head is an error only if base does not skip too, which its set-up decides."""
    with start_worker(side, schedule.timeout) as worker:
        try:
            worker.call("set_up")
        except WorkerError as error:
            note_failure(result, error)


def _pairs_to_start(prepared: Prepared, case: Case, at_once: int) -> int:
    """As many as there is room for, but no more than a verdict is likely to need."""
    missing = FEWEST_PAIRS - len(case.pairs)
    if missing == 0:  # a verdict that these have just missed mostly comes with one more
        return 1
    if missing < 0:
        return at_once
    may_wait = all(prepared.alone.get((case.name, role)) == "never" for role in ROLES)
    waiting = room.pairs_in_waiting(case, at_once) if may_wait else 0
    return min(at_once + waiting, missing)


def _pairs_that_fit(case: Case, seconds: float) -> float:
    """The first pair also imports, looks and checks, so each of the next is reckoned at half its time."""
    if not case.pairs or not case.pairs[-1].wall_seconds:
        return 1
    latest = case.pairs[-1].wall_seconds
    return seconds / (latest / 2 if len(case.pairs) == 1 else latest)


def _advance(prepared: Prepared, case: Case, most_pairs: float) -> None:
    """More pairs; and where base has dropped out, head still has to show that it runs."""
    at_once = room.pairs_at_once(case)
    count = int(min(_pairs_to_start(prepared, case, at_once), most_pairs))
    if count > 1 and case.name not in prepared.crowded:
        _add_later_pairs(prepared, case, count, at_once)
    elif case.measurable:
        _add_pair(prepared, case)
    if case.pairs:
        return
    base, head = prepared.sides[case.name]
    schedule = prepared.request.schedule
    if case.base.status != "ok" and case.head.status == "ok":
        case.head = measure(head, prepared.entries[case.name], schedule)
    elif case.head.status == "skipped" and case.base.status == "ok":
        _set_up_only(base, case.base, schedule)


def run(prepared: Prepared, on_pair: Callable[[Case], None] = lambda case: None) -> Gate:
    """Benchmarks take turns, so that a short budget is spread over all. Each gets one pair regardless."""
    gate = prepared.gate
    start = time.monotonic()
    waiting = list(gate.cases)
    while waiting:
        case = waiting.pop(0)
        # The first pair compiles and checks, so it says little about the next.
        expected = min((pair.wall_seconds for pair in case.pairs[1:]), default=0)
        seconds_left = _budget(prepared) - (time.monotonic() - start)
        if case.pairs and expected > seconds_left:
            continue
        _advance(prepared, case, _pairs_that_fit(case, seconds_left))
        if case.base.status == case.head.status == "skipped":
            gate.skipped[case.name] = case.head.reason or ""
            gate.cases.remove(case)
        elif verdict.needs_pairs(gate, case):
            waiting.append(case)
        gate.seconds = time.monotonic() - start
        on_pair(case)
    refuse_nothing(gate)
    return gate
