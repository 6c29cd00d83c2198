"""A default micro-batch that does not fit."""

import pytest

from stepbench.compare.fitting import DoesNotFit, measure_what_fits
from stepbench.core.project import Project
from stepbench.core.record import Result
from stepbench.core.side import Side
from stepbench.measure.catalog import Catalog, Entry

SUITE = """
    from dataclasses import dataclass
    import torch
    import stepbench

    @dataclass(frozen=True)
    class Options:
        micro_batch: int = 6
        accum: int = 2

    @stepbench.benchmark(variants={variants}, options=Options)
    def train(ctx):
        with open({log!r}, "a") as log:
            print(ctx.variant, ctx.options.micro_batch, file=log)

        def run():
            if ctx.variant == "hungry" and ctx.options.micro_batch > 4:
                torch.empty(1 << 60, dtype=torch.uint8)

        return stepbench.Step(run=run, items=ctx.options.micro_batch * ctx.options.accum)
"""


@pytest.mark.parametrize("variants", [["lean", "hungry"], ["hungry", "lean"]], ids=" then ".join)
def test_all_variants_take_the_smaller_micro_batch_and_say_so(variants, workspace):
    log = workspace.root / "set_ups"
    workspace.write({"suites/toy.py": SUITE.format(variants=variants, log=str(log))})
    code, output, found = workspace.record("run", "--device", "cpu", "--steps", 3, "--pairs", 1)
    assert code == 0, output
    assert len(found) == 2
    for entry in found.values():
        assert (entry["options"], entry["items"]) == ({"micro_batch": 3, "accum": 4}, 12)
    assert "micro-batch of 6 ran out of memory, so this is with -u micro_batch=3" in " ".join(output.split())
    assert ("lean 6" in log.read_text()) == (variants[0] == "lean")


@pytest.mark.parametrize(
    ("given", "has", "tried"),
    [
        ({}, ("micro_batch", "accum"), [None, "2", "1", None]),
        ({"micro_batch": "4"}, ("micro_batch", "accum"), ["4"]),
        ({"accum": "4"}, ("micro_batch", "accum"), [None]),
        ({}, ("micro_batch",), [None]),
    ],
    ids=["nothing fits", "the user's size", "the user's accum", "no accum"],
)
def test_otherwise_all_variants_are_measured_as_asked(given, has, tried, tmp_path):
    entries = [Entry("toy/train", options={name: {"default": 4} for name in has})]
    sizes = []

    def measure(catalog, may_give_up):
        sizes.append(catalog.template.options.get("micro_batch"))
        if may_give_up:
            raise DoesNotFit
        return [Result("toy/train", status="error", failure="memory")]

    (result,) = measure_what_fits(Catalog(Side(Project(tmp_path), options=given), entries), entries, measure)
    assert (result.failure, sizes) == ("memory", tried)
