"""Every branch against the first and against the one before it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stepbench.experiments.branch import Branch, Trial
from stepbench.options import as_text
from stepbench.record import Result
from stepbench.report import run_table, terminal, units


@dataclass(frozen=True)
class Row:
    branch: Branch
    trial: Trial
    against_first: float | None
    against_previous: float | None
    changes: list[str]
    """How its work differs from that of the nearest branch before it that ran."""

    def to_json(self) -> dict[str, Any]:
        return self.trial.to_json() | {
            "branch": self.branch.name,
            "commit": self.branch.commit,
            "speed_up_over_first": self.against_first,
            "speed_up_over_previous": self.against_previous,
        }


def _speed_up(old: Result, new: Result) -> float | None:
    """By throughput, since an experiment may change the batch. For a quantity, how many times smaller."""
    if old.unit != new.unit:
        return None
    if old.throughput and new.throughput:
        return new.throughput / old.throughput
    return old.value / new.value if old.value and new.value else None


def _changes(old: Result, new: Result, given: Sequence[str]) -> Iterator[str]:
    for name, value in new.workload.items():
        if old.workload.get(name, value) != value:
            yield f"{name} {as_text(old.workload[name])} -> {as_text(value)}"
    for name in given:
        if (name in old.options) != (name in new.options):
            yield f"-u {name} {'now applies' if name in new.options else 'no longer applies'}"


def rows(branches: Sequence[Branch]) -> list[Row]:
    found = []
    for name in dict.fromkeys(name for branch in branches for name in branch.trials):
        trials = [branch.trials.get(name) or Trial(Result(name, "skipped", "not run")) for branch in branches]
        for index, (branch, trial) in enumerate(zip(branches, trials, strict=True)):
            result, earlier = trial.result, [before.result for before in trials[:index]]
            ran = [before for before in earlier if before.status == "ok"]
            changes = [*_changes(ran[-1], result, [*branch.side.options])] if ran and result.workload else []
            first, previous = (_speed_up(earlier[n], result) if earlier else None for n in (0, -1))
            found.append(Row(branch, trial, first, previous, changes))
    return found


def _cells(row: Row) -> dict[str, str]:
    result = row.trial.result
    ran = result if result.status == "ok" else Result(result.name)
    losses = row.trial.losses().get("loss") if result is ran else None
    ends = (units.change(end / (result.median or 1)) for end in result.interval or ())
    return {
        "benchmark": result.name,
        "branch": row.branch.name,
        "median": run_table.headline(result) if result.name in row.branch.trials else "not run",
        "95% interval": "/".join(ends) or units.NONE,
        "throughput": units.rate(result.throughput, result.unit),
        "vs first": units.times(row.against_first),
        "vs previous": units.times(row.against_previous),
        "memory": units.size(ran.memory.get("peak")),
        "syncs": units.count(ran.syncs),
        "last loss": f"{losses[-1]:.6g}" if losses else units.NONE,
    }


def show(branches: Sequence[Branch]) -> None:
    if found := rows(branches):
        cells = [_cells(row) for row in found]
        terminal.table([*cells[0]], [[*row.values()] for row in cells], left=2)
        terminal.say(
            "\nAbove 1x is faster. To confirm a gain of a few per cent, use `stepbench gate`.", "dim"
        )
    for row in found:
        if row.changes:
            what = f"{row.branch.name}: {row.trial.result.name} does different work"
            terminal.say(f"{what}: {'; '.join(row.changes)}", "yellow")
    for branch in branches:
        problems = run_table.problems([trial.result for trial in branch.trials.values()])
        for level, text in [("error", branch.problem)] if branch.problem and branch.folder else problems:
            terminal.say(
                f"{level}: {branch.name}: {text}", {"error": "red", "warning": "yellow"}.get(level, "")
            )
