"""What a release promised. Add to the files beside this one; never change or remove what is in them."""

import argparse
import json
from pathlib import Path

import pytest

import stepbench
from stepbench import cli
from stepbench.errors import Exit

HERE = Path(__file__).parent
RELEASED = json.loads((HERE / "interface.json").read_text())


def arguments(command):
    commands = next(
        a for a in cli.build_parser(command)._actions if isinstance(a, argparse._SubParsersAction)
    )
    actions = commands.choices[command]._actions
    return [name for action in actions for name in action.option_strings or [action.metavar or action.dest]]


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_every_released_flag_remains(command):
    assert set(RELEASED["commands"][command].split()) <= set(arguments(command))


def test_released_names_and_exit_codes_remain():
    assert all(hasattr(stepbench, name) for name in RELEASED["names"].split())
    assert {name: Exit[name] for name in RELEASED["exit_codes"]} == RELEASED["exit_codes"]


@pytest.mark.parametrize(
    ("sample", "figures"),
    [
        ("run-1.json", ["51.9 ms", "631k tok/s", "5.40x", "5.94 GiB", "41.5%"]),
        ("gate-1.json", ["verdict: regression", "0 -> 1 host syncs"]),
        ("ddp-1.json", ["2 rank(s) over gloo", "4.94k row/s", "weight_spread"]),
    ],
)
def test_stored_results_open(sample, figures, capsys, tmp_path):
    assert cli.main(["show", str(HERE / sample), "--html", str(tmp_path / "page.html")]) == 0
    printed = capsys.readouterr().out
    assert [figure for figure in figures if figure not in printed] == []
    assert "<svg" in (tmp_path / "page.html").read_text()
