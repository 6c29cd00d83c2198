"""A data-parallel result as rows and remarks, for the terminal and the page alike."""

import sys
from typing import Any

from stepbench.core import terminal, units
from stepbench.core.options import as_text
from stepbench.ddp.job import COUNTS
from stepbench.ddp.result import ParallelResult, RankResult
from stepbench.report import html, run_table

Table = tuple[list[str], list[list[str]]]


def _hours(hours: float | None) -> str:
    if hours is None:
        return units.NONE
    return f"{units.figure(hours)} h"


def title(result: ParallelResult) -> str:
    text = f"{result.name}: {len(result.ranks)} rank(s) over {result.backend}"
    if result.balance:
        text += f", balance {result.balance}"
    return text


def caveats(result: ParallelResult) -> list[str]:
    """What a reader must know before any figure."""
    found = []
    if result.share_gpu:
        found.append("SHARED CARD: the ranks took turns on one card. No time here is a measure of scaling.")
    if result.simulated_speeds:
        ratio = ":".join(f"{speed:g}" for speed in result.simulated_speeds)
        found.append(
            f"SIMULATION: the ranks were slowed to {ratio} by sleeping. "
            "No figure here is of real unequal cards."
        )
    return found


def summary(result: ParallelResult) -> dict[str, str]:
    step = units.duration(result.step_seconds)
    if result.interval:
        low, high = result.interval
        step += f" (95% interval {units.duration(low)} to {units.duration(high)})"
    samples = sum(rank.share.samples for rank in result.ranks)
    fastest = max(result.solo_throughputs)
    best = units.rate(fastest, result.unit)
    lines = {
        "throughput": units.rate(result.throughput, result.unit),
        "step": step,
        f"{result.unit} a step": f"{units.count(result.items)} (global batch {samples})",
        "speed-up": f"{units.times(result.speed_up)} the fastest rank alone ({best})",
        "scaling efficiency": f"{result.scaling_efficiency:.1%} of the ranks' rates alone, summed; "
        f"{result.efficiency_without_communication:.1%} with communication set apart",
    }
    if result.budget:
        alone = _hours(result.hours_at(fastest))
        lines[f"{units.count(result.budget)} {result.unit}"] = (
            f"{_hours(result.hours)} (fastest rank alone: {alone})"
        )
    lines["gradient"] = units.size(result.gradient_bytes)
    if result.bf16_gradients:
        lines["gradient"] += ", sent as bf16"
    if result.exposed_share is not None:
        lines["all-reduce"] = (
            f"{units.duration(result.all_reduce_seconds)} alone; a step's communication, "
            f"which the backward pass does not hide, is {result.exposed_share:.0%} of that"
        )
    return lines | {"weight_spread": f"{result.weight_spread:g}"}


def _device(rank: RankResult, with_host: bool) -> str:
    parts = [rank.device["id"], rank.device.get("name")]
    if with_host:
        parts.insert(0, rank.host)
    return " ".join(filter(None, parts))


def _micro_batches(rank: RankResult) -> str:
    if rank.share.last == rank.micro_batch:
        return str(rank.micro_batch)
    return f"{rank.micro_batch}, last {rank.share.last}"


def ranks(result: ParallelResult) -> Table:
    entries = result.ranks
    several_hosts = len({rank.host for rank in entries}) > 1
    columns = {
        "rank": [str(number) for number in range(len(entries))],
        "device": [_device(rank, several_hosts) for rank in entries],
        "micro-batch": [_micro_batches(rank) for rank in entries],
        "accum": [str(rank.accum) for rank in entries],
        result.unit: [units.count(rank.items) for rank in entries],
        "alone": [units.rate(rate, result.unit) for rate in result.solo_throughputs],
        "compute": [units.duration(result.figure_of(rank.compute_seconds)) for rank in entries],
        "wait": [units.duration(result.figure_of(rank.wait_seconds)) for rank in entries],
        "communication": [units.duration(result.figure_of(result.communication_seconds))] * len(entries),
        "memory": [units.size(rank.memory["peak"]) for rank in entries],
    }
    if result.balance == "auto":
        columns["was free"] = [units.size(rank.free_bytes) for rank in entries]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def split(result: ParallelResult) -> str | None:
    """How to run a chosen split again."""
    if not result.balance:
        return None
    flags = [f"-u {name}={as_text(result.options[name])}" for name in COUNTS if result.options.get(name)]
    return "This split is " + " ".join(flags)


def assumptions(result: ParallelResult) -> str:
    text = (
        "Projection, not measured: more cards like these, each with the same work, and a ring all-reduce at "
        f"{(result.bandwidth or 0) / 1e9:g} GB/s (--bandwidth) with no latency and no overlap."
    )
    if result.projection_error is not None:
        text += f" For this run's own ranks it misses the step's time by {result.projection_error:+.1%}."
    if result.measured_bandwidth:
        text += f" They reached {result.measured_bandwidth / 1e9:.2g} GB/s."
    return text


def projections(result: ParallelResult) -> Table:
    header = ["cards", f"{result.unit} a step", "step", "communication", "throughput", "budget"]
    rows = [
        [
            str(row["cards"]),
            units.count(round(row["items"])),
            units.duration(row["seconds"]),
            units.duration(row["communication_seconds"]),
            units.rate(row["throughput"], result.unit),
            _hours(row["hours"]),
        ]
        for row in result.projections
    ]
    if result.budget is None:
        return header[:-1], [row[:-1] for row in rows]
    return header, rows


def _show_figures(result: ParallelResult, environment: dict[str, Any]) -> None:
    terminal.say(f"\n{title(result)}", "bold")
    terminal.say(f"{run_table.provenance([result], environment)}\n", "dim")
    for caveat in caveats(result):
        terminal.say(f"{caveat}\n", "bold yellow")
    lines = summary(result)
    width = max(map(len, lines))
    for name, text in lines.items():
        terminal.say(f"{name:<{width}}  {text}")
    terminal.say("")
    terminal.table(*ranks(result), left=2)
    if result.balance:
        terminal.say(f"\n{split(result)}")
    remarks = run_table.extras(result)
    if remarks:
        terminal.say(f"\n{'; '.join(remarks)}", "dim")
    if result.projections:
        terminal.say(f"\n{assumptions(result)}\n")
        terminal.table(*projections(result))
    terminal.say("")


def show(result: ParallelResult, environment: dict[str, Any], *, verbose: bool = False) -> None:
    if result.step_seconds:
        _show_figures(result, environment)
    if verbose and result.details:
        terminal.say(result.details)
    run_table.show_problems([result])


def page(result: ParallelResult, environment: dict[str, Any]) -> str:
    return html.render(
        "ddp.html", environment, result=result, view=sys.modules[__name__], run_table=run_table
    )
