"""`stepbench show`: view a saved result."""

import argparse
from pathlib import Path
from typing import Any

from stepbench import files, record
from stepbench.ddp import view as ddp_view
from stepbench.ddp.result import ParallelResult
from stepbench.errors import BadInput, Exit
from stepbench.gate.record import Gate
from stepbench.report import gate_views, html, run_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the record of run, gate or ddp")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")


def _show(document: dict[str, Any], verbose: bool) -> str:
    """Print it, and return its page."""
    machine, entries = document["environment"], document["benchmarks"]
    if document["command"] == "gate":
        gate = Gate.from_json(document)
        gate_views.show(gate)
        return gate_views.page(gate)
    if document["command"] == "ddp":
        (result,) = map(ParallelResult.from_json, entries)
        ddp_view.show(result, machine, verbose=verbose)
        return ddp_view.page(result, machine)
    results = [record.Result.from_json(entry) for entry in entries]
    run_table.show(results, machine, verbose=verbose)
    return html.run_page(results, machine)


def main(args: argparse.Namespace) -> Exit:
    document = record.load(args.file, "run", "gate", "ddp")
    if args.html:
        if args.html.resolve() == args.file.resolve():
            raise BadInput(f"--html {args.html} would overwrite the record")
        files.check_writable(args.html)
    try:
        page = _show(document, args.verbose)
    except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise BadInput(f"{args.file} is damaged: {error!r}") from error
    if args.html:
        files.write_text(args.html, page)
    return Exit.FINE
