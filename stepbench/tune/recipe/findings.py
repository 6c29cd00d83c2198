"""The answer, a row for each switch. `hw_optimizations.json`, the table and the page are views of it."""

import shlex
from dataclasses import dataclass, field
from typing import Literal

from stepbench.measure.catalog import SCRIPT
from stepbench.tune.recipe.evidence import SMALLEST_GAIN, Gain, Question
from stepbench.tune.recipe.search import CLOSE, Search
from stepbench.tune.recipe.switches import PLAIN, DeclaredSwitch, SwitchSet
from stepbench.tune.sweep import as_flags


@dataclass
class Row:
    name: str
    status: Literal["measured", "not measured", "left out", "already on", "unavailable", "error"] = (
        "not measured"
    )
    enabled: bool = False
    measured_gain: Gain | None = None
    on_top_of: list[str] = field(default_factory=list)
    gain_in_combination: Gain | None = None
    claimed_gain: str = ""
    memory: int | None = None
    memory_without: int | None = None
    joules: float | None = None
    joules_without: float | None = None
    watts: float | None = None
    compile_seconds: float | None = None
    steps_to_repay: float | None = None
    results: Literal["same", "changed", "not checked"] = "not checked"
    how_to_enable: str = ""
    note: str = ""
    shared_with: list[str] = field(default_factory=list)
    """Switches that could only come and go with this one, so that `gain_in_combination` is theirs too."""
    in_place_of: list[str] = field(default_factory=list)
    """The alternatives that `gain_in_combination` is against."""


@dataclass
class Findings:
    name: str
    device: str
    """The card's name, or `cpu`."""
    size: str
    complete: bool
    fits: bool
    """Whether the best combination is within the memory cap, if there is one."""
    options: dict[str, str]
    """What reproduces the best combination, as typed after `-u`."""
    command: str
    best: Row
    switches: list[Row]
    warnings: list[str]
    edits: list[str] = field(default_factory=list)
    """Where the switches were applied from outside, how to make the best combination the code's own."""
    estimate: float | None = None
    """Until the best combination has met the plain step, the product of the gains that led to it."""


def _brief(reason: str | None) -> str:
    return (reason or "").partition("\n")[0].removesuffix(". Its last output:")


def _measure(row: Row, search: Search, question: Question) -> str:
    """Fills in the row. Returns what speaks against it whatever its speed, if anything does."""
    evidence = search.evidence
    base, head = question
    failure = evidence.failure(head)
    if failure and search.switches.is_outside:  # nobody promised that the step would bear it
        row.status = "unavailable"
        return f"breaks the step: {_brief(failure.reason)}"
    if failure:
        row.status = "unavailable" if failure.status == "skipped" else "error"
        return failure.reason or ""
    if evidence.failure(base):
        row.status = "left out"
        return f"needs {' and '.join(search.switches.ordered(base))}, which did not run"
    gain = evidence.gain(base, head)
    if gain is None:
        return ""
    row.status = "measured"
    row.measured_gain = gain
    row.memory = evidence.memory(head)
    row.memory_without = evidence.memory(base)
    row.joules_without, row.joules = evidence.joules(base, head)
    row.watts = evidence.watts(head)
    row.compile_seconds = evidence.compile_seconds(base, head, search.alone.values())
    row.steps_to_repay = evidence.steps_to_repay(base, head, search.alone.values())
    if not evidence.was_checked(head):
        return ""
    change = evidence.change(head)
    if change:
        row.results = "changed"
        return f"changes results: {change}"
    row.results = "same"
    return ""


def _why_not(search: Search, switch: DeclaredSwitch, gain: Gain | None) -> str:
    """Why a switch that is sound alone is not in the best combination."""
    evidence = search.evidence
    if switch.for_memory and not search.cap:
        return "recommended only under --max-memory"
    with_it = search.switches.add(search.best, switch.name)
    rivals = search.switches.ordered(search.best - with_it)
    if rivals:
        return f"{' and '.join(rivals)} was chosen instead"
    if switch.name in search.tried:
        head = search.tried[switch.name][1]
        failure = evidence.failure(head)
        if failure:
            return f"fails in combination: {_brief(failure.reason)}"
        if not evidence.sound(head):
            return f"changes results in combination: {evidence.change(head)}"
        if not search.fits(head):
            return "does not fit under --max-memory"
        gain = evidence.gain(*search.tried[switch.name])
    if gain is None or gain.pays:
        return "not tried in combination"
    if not (gain.interval or gain.settled) and gain.speed_up > CLOSE:
        return "too few pairs to tell"
    if gain.speed_up >= SMALLEST_GAIN:
        return "its gain cannot be told from noise"
    at_best = gain.interval[1] if gain.interval else gain.speed_up
    if at_best < 1:
        return "slower"
    return "no gain of 1% was seen"


def _row(search: Search, switch: DeclaredSwitch) -> Row:
    row = Row(
        switch.name, enabled=switch.name in search.best, on_top_of=switch.needs, claimed_gain=switch.claim
    )
    options: dict[str, str] = {}
    for name in (*switch.needs, switch.name):
        options |= search.switches.by_name[name].on
    row.how_to_enable = switch.edit or as_flags(options)
    if switch.unavailable:
        row.status = "unavailable"
        row.note = switch.unavailable
        return row
    if switch.left_out:
        row.status = "already on" if switch.is_already_on else "left out"
        row.note = switch.left_out
        return row
    reason = _measure(row, search, search.alone[switch.name])
    if switch.name in search.tried:
        base, head = search.tried[switch.name]
        row.gain_in_combination = search.evidence.gain(base, head)
        if row.gain_in_combination:
            row.shared_with = search.switches.ordered(head - base - {switch.name})
            row.in_place_of = search.switches.ordered(base - head)
    if row.status == "measured" and not (reason or row.enabled):
        reason = _why_not(search, switch, row.measured_gain)
    row.note = "; ".join(filter(None, (reason, switch.note)))
    return row


def _warnings(search: Search, best: Row) -> list[str]:
    found: dict[str, list[str]] = {}
    for name, question in {**search.alone, best.name: (PLAIN, search.best)}.items():
        comparison = search.evidence.comparisons.get(question)
        if comparison is None or not comparison.pairs:
            continue
        texts = list(comparison.head.warnings)
        if any(result.is_at_power_limit for result in search.evidence.results(question[1])):
            texts.append("the card is at its power limit")
        if comparison.alternation == "processes":
            texts.append("two copies did not fit, so whole processes took turns; compile time may be more")
        for text in texts:
            found.setdefault(text, []).append(name)
    warnings = [f"{', '.join(names)}: {text}" for text, names in found.items()]
    if best.status == "measured" and best.results == "not checked":
        warnings.append("results were not checked: the step returns nothing that repeats from run to run")
    return warnings


def _command(switches: SwitchSet, flags: str) -> str:
    side = switches.plain
    is_typed = switches.entry.name == SCRIPT
    words = ["stepbench", "run"]
    if not is_typed:
        words.append(switches.entry.name)
    if not side.script:
        words += ["--size", str(side.size), "--device", str(side.device)]
    if side.threads:
        words += ["--threads", str(side.threads)]
    script = shlex.join(["--", *side.script]) if is_typed else ""
    return " ".join(filter(None, (shlex.join(words), flags, script)))


def findings(search: Search) -> Findings:
    options = search.switches.options(search.best)
    best = Row("together", enabled=True, how_to_enable=as_flags(options))
    best.note = _measure(best, search, (PLAIN, search.best))
    rows = [_row(search, switch) for switch in search.switches.by_name.values()]
    kept = [search.switches.by_name[name] for name in search.switches.ordered(search.best)]
    return Findings(
        name=search.switches.entry.name,
        device=search.switches.device_name,
        size="" if search.switches.plain.script else str(search.switches.plain.size),
        complete=not search.next_questions(),
        fits=search.fits(search.best),
        options=options,
        command=_command(search.switches, best.how_to_enable),
        best=best,
        switches=rows,
        warnings=_warnings(search, best),
        edits=[switch.edit for switch in kept if switch.edit],
        estimate=search.estimate if kept and best.status == "not measured" else None,
    )
