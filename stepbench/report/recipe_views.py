"""A recipe for the terminal and for a page."""

import math
from typing import Any

from stepbench.core import terminal, units
from stepbench.core.record import Result
from stepbench.report import html, run_table, tuning_plots
from stepbench.report.tuning_plots import Bar
from stepbench.tune.recipe.evidence import Gain
from stepbench.tune.recipe.findings import Findings, Row

_BAR_WIDTH = 40


def _counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def gain(found: Gain | None) -> str:
    if found is None:
        return units.NONE
    if found.interval is None:
        return f"{units.times(found.speed_up)} ({_counted(found.pairs, 'pair')})"
    low, high = found.interval
    return f"{units.times(found.speed_up)} ({low:.2f}-{high:.2f})"


def _repaid_in(row: Row) -> str:
    if row.steps_to_repay is None:
        return units.NONE
    return _counted(math.ceil(row.steps_to_repay), "step")


def _name(row: Row) -> str:
    if row.on_top_of:
        return f"{row.name}*"
    return row.name


def _footnote(row: Row) -> str:
    """What makes the gain in combination other than the switch's own."""
    others = {"shared with": row.shared_with, "in place of": row.in_place_of}
    parts = [f"{how} {' and '.join(names)}" for how, names in others.items() if names]
    if not parts:
        return ""
    return f"^ {', '.join(parts)}"


def _cells(row: Row) -> list[str]:
    if not (row.memory and row.memory_without):
        return [row.name, row.status, row.claimed_gain, *[units.NONE] * 6]
    in_combination = gain(row.gain_in_combination)
    if _footnote(row):
        in_combination += "^"
    return [
        _name(row),
        "yes" if row.enabled else "no",
        row.claimed_gain,
        gain(row.measured_gain),
        in_combination,
        f"{units.size(row.memory)} ({row.memory / row.memory_without - 1:+.0%})",
        f"{row.compile_seconds:.1f} s",
        _repaid_in(row),
        row.results,
    ]


def _energy(row: Row) -> str:
    text = units.energy(row.joules, row.watts)
    if row.joules and row.joules_without:
        return f"{text} ({row.joules / row.joules_without - 1:+.0%})"
    return text


def _rows(found: Findings) -> list[Row]:
    if found.best.measured_gain:
        return [*found.switches, found.best]
    return found.switches


def _table(found: Findings) -> tuple[list[str], list[list[str]]]:
    header = ["switch", "use", "claimed", "alone", "in combination", "memory", "compile", "repaid in", "loss"]
    rows = _rows(found)
    if not any(row.joules for row in rows):
        return header, [_cells(row) for row in rows]
    return [*header, "energy"], [[*_cells(row), _energy(row)] for row in rows]


def _notes(found: Findings) -> list[str]:
    """Each said once, for all the switches that it is true of."""
    said: dict[str, list[str]] = {}
    for row in _rows(found):
        texts = [_footnote(row), row.note]
        if row.on_top_of and row.memory:
            texts.insert(0, f"* measured on top of {' and '.join(row.on_top_of)}")
        for text in filter(None, texts):
            said.setdefault(text, []).append(row.name)
    return [f"{', '.join(names)}: {text}" for text, names in said.items()]


def _verdict(found: Findings) -> str:
    names = ", ".join(row.name for row in found.switches if row.enabled)
    if not any(row.measured_gain for row in found.switches):
        return "No switch has been measured."
    if not found.fits:
        return f"Nothing that was tried fits under --max-memory. The nearest is {names or 'the plain step'}."
    if not names and found.complete:
        return "No switch is recommended."
    if not names:
        return "No switch is recommended so far."
    heading = "Recommended" if found.complete else "Best so far, provisionally"
    if found.best.measured_gain:
        return f"{heading}: {names}: {gain(found.best.measured_gain)} the plain step"
    if found.estimate:
        return f"{heading}: {names}: about {units.times(found.estimate)} the plain step, from their gains"
    return f"{heading}: {names}"


def _bars(found: Findings) -> list[Bar]:
    bars = []
    for row in _rows(found):
        if row.measured_gain:
            bars.append(Bar(_name(row), row.measured_gain.speed_up, row.measured_gain.interval, row.enabled))
    return bars


def _show_bars(measured: list[Bar]) -> None:
    bars = [Bar("plain", 1.0, None, recommended=False), *measured]
    fastest = max(bar.speed_up for bar in bars)
    width = max(len(bar.name) for bar in bars)
    terminal.say("")
    for bar in bars:
        mark = "#" if bar.recommended else "="
        drawn = mark * round(_BAR_WIDTH * bar.speed_up / fastest)
        style = "green" if bar.recommended else ""
        terminal.say(f"{bar.name:{width}} {drawn} {units.times(bar.speed_up)}", style)


def _provenance(found: Findings, environment: dict[str, Any]) -> str:
    plain = Result(found.name, size=found.size or None)
    if found.device != "cpu":
        plain.device = {"name": found.device}
    return f"{plain.name}, {run_table.provenance([plain], environment)}"


def show(found: Findings, environment: dict[str, Any]) -> None:
    terminal.say(f"\n{_provenance(found, environment)}\n", "dim")
    terminal.table(*_table(found), left=3)
    notes = _notes(found)
    if notes:
        terminal.say("\n" + "\n".join(notes), "dim")
    bars = _bars(found)
    if bars:
        _show_bars(bars)
    for warning in found.warnings:
        terminal.say(f"warning: {warning}", "yellow")
    terminal.say(f"\n{_verdict(found)}\n{found.command}", "bold")
    if found.edits:
        terminal.say("\n".join(["\nTo keep it:", *(f"  {edit}" for edit in found.edits)]))


def page(found: Findings, environment: dict[str, Any]) -> str:
    bars = _bars(found)
    return html.render(
        "recipe.html",
        environment,
        provenance=_provenance(found, environment),
        verdict=_verdict(found),
        command=found.command,
        edits=found.edits,
        chart=tuning_plots.speed_ups(bars) if bars else None,
        rows=_table(found),
        notes=_notes(found),
        warnings=found.warnings,
    )
