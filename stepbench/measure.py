"""Measures one side in a fresh worker."""

from collections.abc import Callable
from dataclasses import dataclass

from stepbench import conditions, stats
from stepbench.catalog import Entry
from stepbench.record import Result
from stepbench.side import Side, Worker, WorkerError

PHASES = ("setting up", "warming up", "timing", "counting")
_SECONDS = {"smoke": 0.3, "small": 1.0, "full": 3.0}
_FEWEST_STEPS = 6  # that give a 95% interval


@dataclass(frozen=True)
class Plan:
    steps: int | None = None
    """Exactly this many timed steps. By default as many as fill a time that suits the size."""
    warmup: int | None = None
    timeout: float = 900


def blank(side: Side, entry: Entry) -> Result:
    """The result before anything has run: skipped or failed already, if the catalog knows why."""
    result = Result(entry.name, variant=entry.variant, size=side.size, unit=entry.unit)
    result.switch_above = entry.switch_above
    if reason := entry.broken or entry.invalid:
        result.status, result.reason = "error", reason
    elif entry.unavailable:
        result.status, result.reason = "skipped", entry.unavailable
    return result


def note_failure(result: Result, error: WorkerError) -> None:
    result.status = "skipped" if error.kind == "skip" else "error"
    result.reason, result.details, result.seconds = str(error), error.details, []


def _drive(worker: Worker, result: Result, plan: Plan, on_phase: Callable[[str], None]) -> None:
    on_phase("setting up")
    result.update(worker.call("set_up"))
    if result.value is not None:
        return
    on_phase("warming up")
    result.update(worker.call("warm_up", steps=plan.warmup))
    # Before timing, so that the counted step is the same one in every run.
    result.sync_sites = worker.call("count_syncs")
    on_phase("timing")
    seconds = 0 if plan.steps else _SECONDS[worker.side.size or "small"]
    with conditions.Watch([worker.group], result.device) as watch:
        result.seconds = worker.call("time_steps", at_least=plan.steps or _FEWEST_STEPS, seconds=seconds)
    on_phase("counting")
    result.conditions = watch.conditions
    result.update(worker.call("summarize"))
    result.counts = worker.call("count_operators")["counts"]
    result.warnings += conditions.doubts(result.conditions) + stats.doubts(result.seconds)


def measure(
    side: Side,
    entry: Entry,
    plan: Plan,
    on_phase: Callable[[str], None] = lambda phase: None,
    on_log: Callable[[str], None] | None = None,
) -> Result:
    """Whatever goes wrong in the worker comes back as the result's status and reason."""
    result = blank(side, entry)
    if result.status == "ok":
        with Worker(side, plan.timeout) as worker:
            try:
                _drive(worker, result, plan, on_phase)
            except WorkerError as error:
                note_failure(result, error)
            if on_log:
                on_log(worker.log(limit=1 << 24))
    return result
