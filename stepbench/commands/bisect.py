"""`stepbench bisect`: find the commit that brought a regression."""

import argparse
import dataclasses
from pathlib import Path

from stepbench import files, git, record
from stepbench.bisection import Bisection, Outcome
from stepbench.commands import _flags, _gating
from stepbench.errors import BadInput, Exit
from stepbench.gate import checks, verdict
from stepbench.report import terminal, units


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("good", metavar="GOOD", help="a commit from before the regression")
    parser.add_argument("bad", metavar="BAD", help="a later one that has it")
    _gating.add_arguments(parser)
    parser.add_argument("--json", type=Path, metavar="FILE", help="where to save the record, with every gate")


def _conclusion(outcome: Outcome, top: Path) -> list[str]:
    def named(commit: str) -> str:
        return f"{commit} ({git.subject(top, commit)})"

    evidence = [f"{outcome.name}, {outcome.check}: {outcome.text}", *(f"  {d}" for d in outcome.details)]
    if outcome.culprit is None:
        if outcome.verdict == "pass":
            return [*evidence, "There is no regression between these commits."]
        return [*evidence, "Inconclusive: the gate cannot tell whether there is a regression to look for."]
    if outcome.verdict == "inconclusive":
        where = f"the search ended at {named(outcome.culprit)}, but the gate does not confirm it"
        return [*evidence, f"Inconclusive: {where}. The regression may have come in several small steps."]
    if outcome.check == "time" and outcome.ratio and outcome.overall_ratio:
        evidence.append(f"From GOOD to BAD the ratio is {units.times(outcome.overall_ratio)}.")
    figure = f"{outcome.check}: {outcome.text}"
    if outcome.check in ("time", "value") and outcome.ratio:
        figure = f"ratio {units.times(outcome.ratio)} ({checks.span(outcome.interval)})"
    if outcome.untested:
        evidence.append("These come just before it and cannot be compared, so it may be any of them:")
        evidence += [f"  {named(commit)}" for commit in outcome.untested]
    title = "The first bad commit that runs" if outcome.untested else "The culprit"
    return [*evidence, f"{title} is {named(outcome.culprit)}: {figure}"]


def main(args: argparse.Namespace) -> Exit:
    if not args.names:
        raise BadInput("name the benchmark to follow with -b; `stepbench list` shows them")
    _flags.check_outputs(args)
    request = _gating.request(args, args.good, args.bad)
    bisection, outcomes = Bisection(request, terminal.say), []
    try:
        outcomes.append(bisection.run())
    finally:
        if bisection.gates:
            gates = [verdict.document(gate) for gate in bisection.gates]
            entries = [dataclasses.asdict(outcome) for outcome in outcomes]
            files.write_json(
                args.json, record.document("bisect", gates[0]["environment"], entries, gates=gates)
            )
            terminal.say(f"Saved in {args.json}\n", "dim")
    terminal.say("\n".join(_conclusion(outcomes[0], request.repository.top)))
    return verdict.EXIT_CODES[outcomes[0].verdict]
