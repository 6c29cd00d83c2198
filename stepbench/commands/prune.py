"""Drop unused CUDA device code from static libraries."""

import argparse
import shutil
import subprocess
from pathlib import Path

from stepbench.errors import BadInput, Exit
from stepbench.prune import architectures, library, link, toolkit
from stepbench.prune.architectures import Architecture


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s LIB.a [LIB.a ...] [--architectures LIST] --out DIR\n"
        "       %(prog)s --link [--architectures LIST] [--out DIR] -- COMMAND ..."
    )
    parser.add_argument(
        "inputs", nargs="+", metavar="LIB.a", help="static libraries; with --link, the command"
    )
    parser.add_argument(
        "--architectures",
        metavar="LIST",
        help="what to keep, such as sm_80,sm_90,compute_90 (default: CUDA_ARCHITECTURES, or by CUDA version)",
    )
    parser.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="the folder for the pruned copies (default with --link: `pruned` beside the command's output)",
    )
    parser.add_argument(
        "--link", action="store_true", help="run a link command on pruned copies of its libraries"
    )


def _prune(paths: list[Path], wanted: list[Architecture], out: Path) -> Exit:
    # Every library is looked at before the first is written, so a refusal leaves no half set.
    prunings = [library.plan(library.read(path), wanted) for path in paths]
    for index, path in enumerate(paths):
        target = out / path.name
        if target.exists() and any(target.samefile(other) for other in paths):
            raise BadInput(f"--out {out}: would overwrite {target}; libraries are never pruned in place")
        twins = [other for other in paths[:index] if other.name == path.name]
        if twins:
            raise BadInput(f"{twins[0]} and {path} would both be written to {target}")
    # Every one is written before the first report, as printing fails once a reader such as `head` has left.
    written = [library.write(pruning, out / pruning.library.path.name) for pruning in prunings]
    for pruning, pruned in zip(prunings, written, strict=True):
        print(library.report(pruning, pruned), flush=True)
    return Exit.FINE


def _link(words: list[str], wanted: list[Architecture], out: Path | None) -> Exit:
    if shutil.which(words[0]) is None:
        raise BadInput(f"--link: {words[0]} is not a program; write the whole link command after --")
    status = subprocess.run(link.pruned_command(words, wanted, out)).returncode
    if status:
        raise BadInput(f"--link: {words[0]} failed with status {status}")
    return Exit.FINE


def main(args: argparse.Namespace) -> Exit:
    wanted = architectures.requested(args.architectures, "--architectures")
    if args.out is None and not args.link:
        raise BadInput("--out DIR is needed: libraries are never pruned in place")
    if args.out is not None and args.out.exists() and not args.out.is_dir():
        raise BadInput(f"--out {args.out}: is not a folder")
    wanted = wanted or architectures.default(toolkit.version("nvprune"))
    try:
        if args.link:
            return _link(args.inputs, wanted, args.out)
        return _prune([Path(name) for name in args.inputs], wanted, args.out)
    except OSError as error:
        raise BadInput(str(error)) from error
