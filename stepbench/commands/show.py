"""`stepbench show`: view a saved run."""

import argparse
from pathlib import Path

from stepbench import files, record
from stepbench.errors import BadInput, Exit
from stepbench.report import html, run_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="the record of a run")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write a self-contained page")
    parser.add_argument("-v", "--verbose", action="store_true", help="show tracebacks")


def main(args: argparse.Namespace) -> Exit:
    document = record.load(args.file, "run")
    try:
        results = [record.Result.from_json(entry) for entry in document["benchmarks"]]
        run_table.show(results, document["environment"], verbose=args.verbose)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise BadInput(f"{args.file} is damaged: {error!r}") from error
    if args.html:
        if args.html.resolve() == args.file.resolve():
            raise BadInput(f"--html {args.html} would overwrite the record")
        files.check_writable(args.html)
        files.write_text(args.html, html.run_page(results, document["environment"]))
    return Exit.FINE
