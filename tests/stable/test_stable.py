"""What a release promised. Add to the files beside this one; never change or remove what is in them."""

import argparse
import inspect
import json
from pathlib import Path

import pytest

import stepbench
from stepbench import cli
from stepbench.commands import show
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


@pytest.mark.parametrize("name", RELEASED["arguments"])
def test_released_calls_still_bind(name):
    """A `*` marks an argument given by keyword alone, and a `=` one that may be left out."""
    signature, released = inspect.signature(getattr(stepbench, name)), RELEASED["arguments"][name].split()
    for given in (released, [argument for argument in released if not argument.endswith("=")]):
        positional = [argument.strip("=") for argument in given if not argument.startswith("*")]
        keywords = {argument.strip("*="): argument.strip("*=") for argument in given if argument[0] == "*"}
        bound = signature.bind(*positional, **keywords).arguments
        assert all(key == value for key, value in bound.items())


SAMPLES = {
    "run-1.json": ["51.9 ms", "631k tok/s", "5.40x", "5.94 GiB", "41.5%"],
    "gate-1.json": ["verdict: regression", "0 -> 1 host syncs"],
    "ddp-1.json": ["2 rank(s) over gloo", "4.94k row/s", "weight_spread"],
    "profile-1.json": ["40.2 ms", "99.7%", "suites/toy.py:19 (backward)", "aten::sum"],
    "recipe-1.json": ["Recommended: quick: 1.99x (1.98-1.99)", "--device cpu -u quick=true"],
    "sweep-1.json": ["Best for toy/train: -u batch=16 (397 tok/s, 490 MiB)", "2,098 h"],
    "calibrate-1.json": ["+10.3%", "0 false alarm(s) in 1 no-op gates"],
    "bisect-1.json": ["(Pause for longer): ratio 1.50x (+49.2% to +50.0%)"],
    "experiments-1.json": ["try/slow", "0.67x", "error: broken: toy/train: suites/toy.py cannot be loaded"],
}
WITHOUT_A_PAGE = ("calibrate", "bisect", "experiments")


def test_every_kind_of_record_has_a_sample():
    assert {json.loads((HERE / name).read_text())["command"] for name in SAMPLES} == set(show.VIEWS)


@pytest.mark.parametrize("sample", SAMPLES)
def test_stored_results_open(sample, capsys):
    assert cli.main(["show", "-v", str(HERE / sample)]) == 0
    printed = capsys.readouterr().out
    assert [figure for figure in SAMPLES[sample] if figure not in printed] == []


@pytest.mark.parametrize(
    "path", sorted((HERE.parents[1] / "docs/records").glob("*.json")), ids=lambda p: p.name
)
def test_the_published_records_open(path, capsys):
    assert cli.main(["show", str(path)]) == 0
    assert json.loads(path.read_text())["benchmarks"][0]["name"] in capsys.readouterr().out


@pytest.mark.parametrize("sample", SAMPLES)
def test_stored_results_become_pages(sample, capsys, tmp_path):
    page = tmp_path / "page.html"
    code = cli.main(["show", str(HERE / sample), "--html", str(page)])
    if sample.startswith(WITHOUT_A_PAGE):
        assert (code, page.exists()) == (Exit.ERROR, False)
        assert "has no page" in capsys.readouterr().err
    else:
        assert code == 0
        assert "<svg" in page.read_text()


@pytest.mark.parametrize("sample", SAMPLES)
def test_a_damaged_record_is_named(sample, capsys, tmp_path):
    damaged = tmp_path / sample
    damaged.write_text(json.dumps(json.loads((HERE / sample).read_text()) | {"benchmarks": [{}]}))
    assert cli.main(["show", str(damaged)]) == Exit.ERROR
    assert f"{damaged} is damaged" in capsys.readouterr().err
