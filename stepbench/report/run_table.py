"""A run as rows and remarks, for the terminal and the page alike."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from stepbench.core import terminal, units
from stepbench.core.record import Result

STYLES = {"error": "red", "warning": "yellow"}


def groups(results: Sequence[Result]) -> dict[str, list[Result]]:
    grouped = defaultdict(list)
    for result in results:
        grouped[result.group].append(result)
    return grouped


def speed_ups(results: Sequence[Result]) -> dict[str, float]:
    """Each variant's throughput over that of the first variant that ran, paired where they took turns."""
    ratios: dict[str, float] = {}
    for group in groups(results).values():
        rates = {result.name: result.throughput for result in group if result.throughput}
        if len(rates) < 2:
            continue
        first = next(iter(rates.values()))
        ratios |= {name: rate / first for name, rate in rates.items()}
        ratios |= {result.name: result.paired.ratio for result in group if result.paired}
    return ratios


def _speed_up(result: Result, ratio: float | None) -> str:
    if not (result.paired and result.paired.interval):
        return units.times(ratio)
    low, high = result.paired.interval
    mark = "*" if result.paired.pairs == 1 else ""
    return f"{units.times(ratio)} ({low:.2f}-{high:.2f}){mark}"


def footnotes(results: Sequence[Result]) -> list[str]:
    found = []
    if any(result.paired and result.paired.interval and result.paired.pairs == 1 for result in results):
        found.append("* from one process a variant; another may differ, which --pairs 4 allows for")
    for group in groups(results).values():
        timed = [result for result in group if result.mean]
        apart = [result.name for result in timed[1:] if not result.paired]
        if apart and group[0].timing == "stretches":
            found.append(
                f"{', '.join(apart)}: not timed in turns with the first, so the speed-up may have drifted, "
                "which --pairs 4 allows for"
            )
    return found


def _mfu(result: Result) -> str:
    if isinstance(result.mfu, float):
        return f"{result.mfu:.1%}"
    return result.mfu or units.NONE


def _syncs(result: Result) -> str:
    if result.syncs is None:
        return units.NONE
    return units.decimal(result.syncs)


def _if_ran(result: Result) -> Result:
    """A blank in place of one that did not finish, so that its partial figures fill no cell."""
    if result.status == "ok":
        return result
    return Result(result.name)


def interval(result: Result) -> str:
    if not (result.step_interval and result.step_seconds):
        return units.NONE
    return "/".join(units.change(end / result.step_seconds) for end in result.step_interval)


def table(results: Sequence[Result]) -> tuple[list[str], list[list[str]]]:
    """The header and the rows, without columns that no benchmark fills."""
    ratios = speed_ups(results)
    columns = {
        "benchmark": [r.name for r in results],
        "step": [r.headline for r in results],
        "95% interval": [interval(r) for r in results],
        "steps": [units.count(len(r.seconds) or None) for r in results],
        "throughput": [units.rate(r.throughput, r.unit) for r in results],
        "speed-up": [_speed_up(r, ratios.get(r.name)) for r in results],
    }
    counted = "launches" if any("launches" in r.counts for r in results) else "operators"
    ran = [_if_ran(result) for result in results]
    columns |= {
        "memory": [units.size(r.memory.get("peak")) for r in ran],
        "MFU": [_mfu(r) for r in ran],
        "syncs": [_syncs(r) for r in ran],
        counted: [units.count(r.counts.get(counted)) for r in ran],
        "first step": [units.duration(r.first_step_seconds) for r in ran],
    }
    columns = {title: cells for title, cells in columns.items() if set(cells) != {units.NONE}}
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def extras(result: Result) -> list[str]:
    """The figures that have no column."""
    if result.median is None:
        return []
    found = [units.rate(result.per_second(amount), unit) for unit, amount in result.amounts.items()]
    if result.period:
        found.append(f"{result.period}, in {result.consecutive_steps:,} consecutive steps")
    if result.flops_per_second:
        found.append(units.flops(result.flops_per_second))
    if result.joules:
        found.append(units.energy(result.joules, result.watts))
    if result.is_at_power_limit:
        found.append(f"the card is at its power limit of {result.watts_allowed:.0f} W")
    if "kernels" in result.counts:
        found.append(f"{units.count(result.counts['kernels'])} kernels")
    for name, value in result.metrics.items():
        text = value if isinstance(value, str) else units.count(value)
        found.append(f"{name}: {text}")
    return found


def problems(results: Sequence[Result]) -> list[tuple[str, str]]:
    """(level, text), with one line for all the benchmarks that share a cause."""
    names: dict[tuple[str, str | None], list[str]] = defaultdict(list)
    for result in results:
        if result.status != "ok":
            names[result.status, result.reason].append(result.name)
        for warning in result.warnings:
            names["warning", warning].append(result.name)
    ordered = sorted(names, key=lambda key: ("skipped", "warning", "error").index(key[0]))
    return [(level, f"{', '.join(names[level, text])}: {text}") for level, text in ordered]


def _speed_up_bounds(first: Result, other: Result) -> tuple[float, float]:
    if other.paired and other.paired.interval:
        return other.paired.interval
    if not (first.step_interval and other.step_interval and first.items and other.items):
        return 0, math.inf
    work = other.items / first.items
    first_low, first_high = first.step_interval
    low, high = other.step_interval
    least = work * first_low / high
    most = work * first_high / low if low else math.inf
    return least, most


def recommendations(results: Sequence[Result]) -> list[str]:
    ratios = speed_ups(results)
    found = []
    for name, group in groups(results).items():
        ran = [result for result in group if result.name in ratios]
        bar = group[0].switch_above
        if not ran or bar is None:
            continue
        first = ran[0]
        best = max(ran[1:], key=lambda result: ratios[result.name])
        gain = units.times(ratios[best.name])
        low, high = _speed_up_bounds(first, best)
        if low <= bar < high:
            found.append(f"{name}: none; {best.variant} gives {gain}, too unsteadily to tell from {bar:g}x")
        elif ratios[best.name] > bar:
            found.append(f"{name}: switch to {best.variant}, at {gain} {first.variant}")
        else:
            found.append(f"{name}: keep {first.variant}; {best.variant} gives {gain}, not more than {bar:g}x")
    return found


def provenance(results: Sequence[Result], environment: dict[str, Any]) -> str:
    """One line that says what the figures are of."""
    cards = {result.device["name"] for result in results if "name" in result.device}
    on_gpu = any(result.device.get("type") == "cuda" for result in results)
    host = f"{environment.get('cpu')} ({environment.get('cores')} cores)"
    unnamed = "a GPU" if on_gpu else host
    hardware = ", ".join(sorted(cards)) or unnamed
    parts = [f"size {result.size}" for result in results[:1] if result.size]
    # A script has an interpreter of its own.
    releases = dict.fromkeys(
        result.versions["torch"] for result in results if result.script and result.versions
    )
    if not any(result.script for result in results):
        releases = {environment.get("packages", {}).get("torch"): None}
    parts += [hardware, *(f"torch {release}" for release in releases)]
    commit = environment.get("commit")
    if commit:
        changes = " with uncommitted changes" if environment.get("dirty") else ""
        parts.append(f"commit {commit[:10]}{changes}")
    return ", ".join(parts)


def show_problems(results: Sequence[Result]) -> None:
    for level, text in problems(results):
        terminal.say(f"{level}: {text}", STYLES.get(level, ""))


def show(results: Sequence[Result], environment: dict[str, Any], *, verbose: bool = False) -> None:
    terminal.say(f"\n{provenance(results, environment)}\n", "bold")
    terminal.table(*table(results))
    terminal.say("\n".join(footnotes(results)), "dim")
    for result in results:
        found = extras(result)
        if found:
            terminal.say(f"{result.name}: {'; '.join(found)}", "dim")
        if verbose and result.details:
            terminal.say(f"{result.name}:\n{result.details}")
    show_problems(results)
    if not verbose and any(result.details for result in results):
        terminal.say("The saved record has the details; `stepbench show -v FILE` prints them.", "dim")
    for text in recommendations(results):
        terminal.say(f"recommendation: {text}", "bold")
