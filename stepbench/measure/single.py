"""Measures a side in a fresh worker: set-up, warm-up, the timed steps, and then what is counted."""

import dataclasses
from collections.abc import Callable, Sequence

from stepbench.core import stats, units
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.measure import conditions, energy, leaks, sync_rates
from stepbench.measure.catalog import Entry
from stepbench.measure.live import Failed, LiveSide, ask_all, summarize
from stepbench.measure.timing import Schedule, seconds_for, time_sides
from stepbench.process.launcher import start_worker
from stepbench.process.log import KEPT_BYTES
from stepbench.process.worker import WorkerError

PHASES = ("setting up", "warming up", "timing", "counting")
_SYNC_SHARE = 0.25  # of the timing's length
_STEPS_TO_SEE_A_LEAK = 16
_LONG_STEP_SECONDS = 1.0

Listener = Callable[[str], None]


def ignore(text: str) -> None:
    pass


def blank(side: Side, entry: Entry) -> Result:
    """The result before anything has run: skipped or failed already, if the catalog knows why."""
    result = Result(entry.name, variant=entry.variant, size=side.size, unit=entry.unit)
    result.switch_above = entry.switch_above
    if entry.script:
        result.script = entry.script
        result.size = None
    if side.device:
        result.device = {"type": side.device.partition(":")[0]}
    if entry.broken or entry.invalid:
        result.status = "error"
        result.reason = entry.broken or entry.invalid
    elif entry.unavailable:
        result.status = "skipped"
        result.reason = entry.unavailable
    return result


def note_failure(result: Result, error: WorkerError) -> None:
    result.status = "skipped" if error.kind == "skip" else "error"
    result.failure = error.kind
    result.reason = str(error)
    result.details = error.details
    result.seconds = []


def set_up(live: LiveSide, on_phase: Listener) -> None:
    on_phase("setting up")
    live.result.update(live.call("set_up"))


def warm_up(live: LiveSide, schedule: Schedule, on_phase: Listener) -> None:
    if live.result.value is None:
        on_phase("warming up")
        live.note_warm_up(live.call("warm_up", steps=schedule.warmup))


def steps_to_watch_for_syncs(live: LiveSide, schedule: Schedule) -> int:
    if schedule.frugal:
        return 1
    return live.steps_in(_SYNC_SHARE * seconds_for(live))


def _count_syncs(sides: Sequence[LiveSide], schedule: Schedule) -> None:
    steps = {live: steps_to_watch_for_syncs(live, schedule) for live in sides}
    for live, rates in zip(sides, sync_rates.watch(steps), strict=True):
        live.result.sync_sites = rates.sites
        live.result.sync_steps = rates.steps


def _measure_energy(sides: Sequence[LiveSide], schedule: Schedule) -> None:
    if not schedule.frugal:
        for live in sides:
            energy.measure(live)


def _doubts(result: Result) -> list[str]:
    found = conditions.doubts(result.conditions) + stats.doubts(result.seconds, result.period)
    for place, growth in result.growth.items():
        if growth >= leaks.SMALLEST_LEAK:
            found.append(f"the {place}'s memory grows by {units.size(growth)} a step")
    return found


def time_and_count(sides: Sequence[LiveSide], schedule: Schedule, on_phase: Listener) -> None:
    """For sides that are ready. Raises `Failed`."""
    on_phase("timing")
    # This also collects the garbage of set-up.
    before = dict(zip(sides, ask_all(sides, "memory_in_use"), strict=True))
    time_sides(sides, schedule)
    on_phase("counting")
    # A handful of steps cannot tell a leak from a queue that fills.
    watched = [
        live for live in sides if len(live.result.seconds) >= _STEPS_TO_SEE_A_LEAK and not schedule.frugal
    ]
    after = ask_all(watched, "memory_in_use")
    summarize(sides)
    for live, last in zip(watched, after, strict=True):
        live.result.growth = leaks.since(live, before[live], last)
    # Counting slows later steps by too little to matter to a long one, and may show its energy to be moot.
    long_steps = [live for live in sides if live.pace > _LONG_STEP_SECONDS]
    _measure_energy([live for live in sides if live not in long_steps], schedule)
    _count_syncs(sides, schedule)
    for live, found in zip(sides, ask_all(sides, "count_operators"), strict=True):
        live.result.counts = found["counts"]
        live.result.warnings += _doubts(live.result)
    _measure_energy([live for live in long_steps if live.result.counts.get("kernels") != 0], schedule)


def pass_on_log(live: LiveSide, on_log: Listener | None) -> None:
    if on_log:
        on_log(live.worker.log(limit=KEPT_BYTES))


def is_a_warm_suites_error(side: Side, result: Result, failure: str | None) -> bool:
    """As when its data runs out. A script that ends is started again."""
    return not side.script and result.first_step_seconds is not None and failure == "error"


def may_have_run_out(failed: Failed, schedule: Schedule) -> bool:
    """With `--steps`, a benchmark may have data or a schedule for few steps more than those."""
    is_counted = bool(schedule.steps) and not schedule.frugal
    return is_counted and is_a_warm_suites_error(failed.side.side, failed.side.result, failed.error.kind)


def measure(
    side: Side, entry: Entry, schedule: Schedule, on_phase: Listener = ignore, on_log: Listener | None = None
) -> Result:
    """Whatever goes wrong in the worker comes back as the result's status and reason."""
    live = LiveSide(side, blank(side, entry))
    if live.result.status != "ok":
        return live.result
    try_frugally = False
    with start_worker(side, schedule.timeout) as live.worker:
        try:
            with live.awake():
                set_up(live, on_phase)
                warm_up(live, schedule, on_phase)
            if live.result.value is None:
                time_and_count([live], schedule, on_phase)
        except Failed as failed:
            note_failure(live.result, failed.error)
            try_frugally = may_have_run_out(failed, schedule)
        pass_on_log(live, on_log)
    if not try_frugally:
        return live.result
    result = measure(side, entry, dataclasses.replace(schedule, frugal=True), on_phase, on_log)
    if result.status == "ok":
        result.warnings.append(
            f"timed with no lead-in, which may flatter a loader, as more steps gave {live.result.reason}"
        )
    return result
