"""A profile for the terminal and for a page."""

import statistics
from typing import Any

from stepbench.core import terminal, units
from stepbench.core.diagnosis import PHASES, REST
from stepbench.measure.profiling import Profile
from stepbench.report import diagnosis_views, html, run_table

Table = tuple[list[str], list[list[str]]]
_UNMARKED = "(unmarked)"
_LONGEST_NAME = 80
_RARE_SHARE_TO_NAME = 0.03


def _stages(profile: Profile) -> dict[str, float]:
    average = statistics.fmean if profile.timing == "stretches" else statistics.median
    stages = {name: average(seconds) for name, seconds in profile.stage_seconds.items()}
    # The instant before the first mark is no stage.
    idle = _UNMARKED not in profile.stage_syncs and _UNMARKED not in profile.stage_issued
    if idle and stages.get(_UNMARKED, 0) < 0.01 * sum(stages.values()):
        stages.pop(_UNMARKED, None)
    if REST in stages:
        return {phase: stages[phase] for phase in PHASES if phase in stages} | stages
    return stages


def _stage_table(profile: Profile, issued: str) -> Table:
    stages = _stages(profile)
    total = sum(stages.values())
    rows = [
        [
            name,
            units.duration(seconds),
            f"{seconds / total:.1%}",
            units.count(sum(profile.stage_syncs.get(name, {}).values())),
            units.count(profile.stage_issued.get(name, 0)),
        ]
        for name, seconds in stages.items()
    ]
    all_issued = sum(profile.stage_issued.values())
    rows.append(["total", units.duration(total), "", units.count(profile.syncs), units.count(all_issued)])
    return ["stage", "time", "share", "syncs", issued], rows


def _sync_table(profile: Profile) -> Table:
    sites = []
    for stage, lines in profile.stage_syncs.items():
        sites += [(count, site, stage) for site, count in lines.items()]
    sites.sort(reverse=True)
    rows = [[f"{site} ({stage})", units.count(count)] for count, site, stage in sites[:15]]
    return ["line that syncs", "syncs"], rows


def _heaviest_table(profile: Profile, work: str) -> Table:
    rows = [[one.name, units.duration(one.seconds), units.count(one.calls)] for one in profile.heaviest]
    return [f"heaviest {work}", "time", "calls"], rows


def _share(share: float | None) -> str:
    return units.NONE if share is None else f"{share:.0%}"


def _work_table(profile: Profile) -> Table:
    header = ["operator", "time", "arithmetic", "memory traffic"]
    if profile.on_gpu:
        header = ["operator: kernel", "time", "of peak arithmetic", "of peak bandwidth", *header[2:]]
    card = profile.device.get("name")
    rows = []
    for work in profile.work:
        name = f"{work.operator}: {work.kernel}" if work.kernel else work.operator
        row = [name, units.duration(work.seconds)]
        if profile.on_gpu:
            row += [_share(work.share_of_arithmetic(card)), _share(work.share_of_bandwidth(card))]
        arithmetic = units.flops(work.flop / work.seconds) if work.flop else units.NONE
        row.append(f"{arithmetic} in {work.precision}" if work.precision else arithmetic)
        row.append(units.size(work.bytes / work.seconds) + "/s")
        rows.append(row)
    return header, rows


def tables(profile: Profile) -> list[Table]:
    on_gpu = profile.device["type"] == "cuda"
    found = [_stage_table(profile, "launches" if on_gpu else "operators")]
    if any(profile.stage_syncs.values()):
        found.append(_sync_table(profile))
    found += diagnosis_views.tables(profile)
    found.append(_heaviest_table(profile, "kernels" if on_gpu else "operators"))
    if profile.work:
        found.append(_work_table(profile))
    return found


def _how_it_was_timed(profile: Profile) -> list[str]:
    step = units.duration(profile.step_seconds)
    if profile.device["type"] != "cuda":
        whole = f"Timed as a whole, this step takes {step}."
        if profile.synchronised:
            return [whole]
        return ["A NAIVE table was asked for, but on a CPU every stage has its own work either way.", whole]
    whole = f"Without syncs at the marks this step takes {step}."
    if profile.synchronised:
        return ["Synchronised at each mark, so every stage is charged with its own GPU work.", whole]
    return [
        "NAIVE table: not synchronised, so GPU work is charged to whichever stage next waits for it.",
        whole,
    ]


def remarks(profile: Profile) -> list[str]:
    found = [*diagnosis_views.verdict(profile), *_how_it_was_timed(profile)]
    step = profile.step_seconds
    if step and profile.rare_seconds > _RARE_SHARE_TO_NAME * step:
        rare = units.duration(profile.rare_seconds)
        found.append(f"Rare slow steps, such as evaluations, add {rare} to that. The bound leaves them out.")
    if profile.gpu_busy_seconds is not None and step:
        step -= profile.rare_seconds
        idle = max(step - profile.gpu_busy_seconds, 0)
        busy = units.duration(profile.gpu_busy_seconds)
        share = f"{idle / step:.0%}"
        found.append(f"In a step the GPU is busy for {busy} and idle for {units.duration(idle)} ({share}).")
    if set(profile.stage_seconds) in ({_UNMARKED}, {REST}):
        found.append('No phase was found in this step: call ctx.mark("forward") and so on where each starts.')
    return found + run_table.extras(profile)


def _shortened(name: str) -> str:
    """A page wraps a kernel's name, and a terminal's table does not."""
    if len(name) <= _LONGEST_NAME:
        return name
    return name[: _LONGEST_NAME - 3] + "..."


def show(profile: Profile, environment: dict[str, Any]) -> None:
    terminal.say(f"\n{profile.name}, {run_table.provenance([profile], environment)}", "bold")
    terminal.say("\n".join(remarks(profile)))
    for header, rows in tables(profile):
        terminal.say("")
        terminal.table(header, [[_shortened(cell) for cell in row] for row in rows])


def page(profiles: list[Profile], environment: dict[str, Any]) -> str:
    sections = []
    for profile in profiles:
        if profile.status == "ok":
            bars = [(name, seconds, units.duration(seconds)) for name, seconds in _stages(profile).items()]
            time_line = diagnosis_views.time_line(profile)
            sections.append((profile.name, remarks(profile), bars, time_line, tables(profile)))
    return html.render("profile.html", environment, sections=sections, results=profiles, view=run_table)
