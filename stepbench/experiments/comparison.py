"""Every branch against the first and against the one before it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from stepbench.experiments.branch import Branch, Trial
from stepbench.options import as_text
from stepbench.record import Result
from stepbench.report import run_table, terminal, units

_NOT_RUN = "not run"


@dataclass(frozen=True)
class Row:
    branch: str
    commit: str
    trial: Trial
    against_first: float | None
    against_previous: float | None
    changes: list[str]
    """How its work differs from that of the nearest branch before it that ran."""

    def to_json(self) -> dict[str, Any]:
        return self.trial.to_json() | {
            "branch": self.branch,
            "commit": self.commit,
            "speed_up_over_first": self.against_first,
            "speed_up_over_previous": self.against_previous,
            "changes": self.changes,
        }

    @classmethod
    def from_json(cls, entry: dict[str, Any]) -> Self:
        trial = Trial(Result.from_json(entry), entry["stage_seconds"], entry["returned"])
        gains = entry["speed_up_over_first"], entry["speed_up_over_previous"]
        return cls(entry["branch"], entry["commit"], trial, *gains, entry["changes"])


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


def _trial(branch: Branch, name: str) -> Trial:
    """A suite that does not load stands for each benchmark that other branches have in it."""
    if name not in branch.trials and (suite := branch.trials.get(name.partition("/")[0])):
        return Trial(dataclasses.replace(suite.result, name=name))
    return branch.trials.get(name) or Trial(Result(name, "skipped", _NOT_RUN))


def rows(branches: Sequence[Branch]) -> list[Row]:
    names = dict.fromkeys(name for branch in branches for name in branch.trials)
    suites, found = {name.partition("/")[0] for name in names if "/" in name}, []
    for name in (name for name in names if name not in suites):
        trials = [_trial(branch, name) for branch in branches]
        for index, (branch, trial) in enumerate(zip(branches, trials, strict=True)):
            result, earlier = trial.result, [before.result for before in trials[:index]]
            ran = [before for before in earlier if before.status == "ok"]
            changes = [*_changes(ran[-1], result, [*branch.side.options])] if ran and result.workload else []
            first, previous = (_speed_up(earlier[n], result) if earlier else None for n in (0, -1))
            found.append(Row(branch.name, branch.commit, trial, first, previous, changes))
    return found


def _cells(row: Row) -> dict[str, str]:
    result = row.trial.result
    ran = result if result.status == "ok" else Result(result.name)
    losses = row.trial.losses().get("loss") if result is ran else None
    return {
        "benchmark": result.name,
        "branch": row.branch,
        "median": _NOT_RUN if result.reason == _NOT_RUN else run_table.headline(result),
        "95% interval": run_table.interval(result),
        "throughput": units.rate(result.throughput, result.unit),
        "vs first": units.times(row.against_first),
        "vs previous": units.times(row.against_previous),
        "memory": units.size(ran.memory.get("peak")),
        "syncs": units.count(ran.syncs),
        "last loss": f"{losses[-1]:.6g}" if losses else units.NONE,
    }


def show(found: Sequence[Row], problems: Mapping[str, str], environment: dict[str, Any]) -> None:
    """`problems` says, by branch, why none of its benchmarks could run."""
    ran = [row.trial.result for row in found if row.trial.result.status == "ok"]
    terminal.say(f"\n{run_table.provenance(ran, environment | {'commit': None})}\n", "bold")
    if cells := [_cells(row) for row in found]:
        terminal.table([*cells[0]], [[*row.values()] for row in cells], left=2)
        terminal.say(
            "\nAbove 1x is faster. To confirm a gain of a few per cent, use `stepbench gate`.", "dim"
        )
    for row in found:
        if row.changes:
            what = f"{row.branch}: {row.trial.result.name} does different work"
            terminal.say(f"{what}: {'; '.join(row.changes)}", "yellow")
    for branch in dict.fromkeys([*(row.branch for row in found), *problems]):
        results = [row.trial.result for row in found if row.branch == branch]
        said = run_table.problems([result for result in results if result.reason != _NOT_RUN])
        for level, text in [("error", problems[branch])] if branch in problems else said:
            terminal.say(f"{level}: {branch}: {text}", run_table.STYLES.get(level, ""))
