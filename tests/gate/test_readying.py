"""Which variants of `run` take their first steps together."""

import dataclasses
from contextlib import ExitStack

import pytest

from stepbench.compare import room
from stepbench.compare.readying import Readying
from stepbench.core.record import Result
from stepbench.measure.live import LiveSide
from stepbench.measure.single import ignore
from stepbench.measure.timing import Schedule

BENCHMARK = "toy/train"
SUITE = """
    import os, pathlib, sys, time, torch, stepbench

    @stepbench.benchmark(warmup=0)
    def train(ctx):
        name, folder = os.environ["NAME"], pathlib.Path(os.environ["FOLDER"])
        if name != "eager":  # what torch.compile leaves behind, without its seconds of imports
            sys.modules["torch._dynamo"] = None
            torch.backend = object.__new__(torch._TorchCompileInductorWrapper)
            torch.backend.config = {"max_autotune": name == "max-autotune"}

        def run():
            (folder / name).touch()
            time.sleep(0.3)
            met = sorted(path.name for path in folder.iterdir())
            time.sleep(0.3)
            (folder / name).unlink()
            torch.backends.cudnn.benchmark = name == "late tuner"
            return " and ".join(met)

        return stepbench.Step(run)
"""


class OnAGpu(LiveSide):
    on_gpu = True

    def note_warm_up(self, facts):
        self.result.update(facts)


@pytest.fixture
def make_ready(side, launcher, tmp_path, monkeypatch):
    def make(*names, at_once):
        monkeypatch.setattr(room, "compiles_at_once", lambda: at_once)
        variables = [{"NAME": name, "FOLDER": str(tmp_path)} for name in names]
        sides = [
            OnAGpu(dataclasses.replace(side, environment=each), Result(each["NAME"])) for each in variables
        ]
        readying = Readying(Schedule(), ignore, ignore, None)
        with ExitStack() as stack:
            for live, worker in zip(sides, launcher.start([live.side for live in sides], 60), strict=True):
                live.worker = stack.enter_context(worker)
            met = [live.result.outputs[0] for live in readying.make_ready(sides)]
        return met, [failed.side.result.name for failed in readying.failures]

    return make


def test_only_variants_that_compile_and_do_not_tune_share_the_card(make_ready):
    met, failed = make_ready("a", "eager", "b", "max-autotune", "c", at_once=2)
    assert (met, failed) == (["a and b", "eager", "a and b", "max-autotune", "c"], [])


def test_one_that_turns_out_to_tune_there_is_left_to_run_alone(make_ready):
    assert make_ready("a", "late tuner", at_once=2) == (["a and late tuner"], ["late tuner"])
