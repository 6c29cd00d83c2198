"""On a GPU, `run`'s variants are forks that have torch's compiler imported."""

import pytest

from stepbench.compare import variants
from stepbench.measure.catalog import Catalog, Entry
from stepbench.measure.timing import Schedule
from stepbench.process.launcher import Launcher

pytestmark = pytest.mark.slow

BENCHMARK = "toy/first"
SUITE = """
    import os, sys, stepbench

    @stepbench.benchmark(variants=["a", "b"], warmup=0)
    def first(ctx):
        early = "torch._dynamo" in sys.modules
        return stepbench.Step(lambda: early)

    @stepbench.benchmark(variants=["a", "b"], warmup=0)
    def second(ctx):
        if ctx.variant == "b":
            os.environ["TORCHDYNAMO_VERBOSE"] = "1"
        import torch._dynamo
        return stepbench.Step(lambda: torch._dynamo.config.verbose)
"""


def test_the_early_import_hides_no_variable_from_the_compiler(side, monkeypatch):
    (side.project.root / "stepbench").mkdir()  # as in a clone of stepbench itself
    monkeypatch.setattr(variants, "Launcher", lambda forks: Launcher(forks=True))
    entries = [
        Entry(f"toy/{name}/{variant}", variant=variant) for name in ("first", "second") for variant in "ab"
    ]
    first, second = variants.Run(Catalog(side, entries), Schedule(steps=4), pairs=1).results()
    assert [result.outputs for result in first] == [[True], [True]]
    assert [result.outputs for result in second] == [[False], [True]]
    assert second[1].paired.interval
