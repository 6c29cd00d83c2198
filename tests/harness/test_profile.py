import json
import re
import statistics

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

SUITE = """
    import time, torch, stepbench

    @stepbench.benchmark()
    def train(ctx):
        x = torch.ones(8192 if ctx.device.type == "cuda" else 8, 8192, device=ctx.device)
        def step():
            ctx.mark("data")
            time.sleep(0.02)
            ctx.mark("forward")
            y = (x @ x.T).sum()
            ctx.mark("log")
            return y.item()
        return stepbench.Step(step)
"""
UNEVEN = """
    import itertools, time, torch, stepbench

    @stepbench.benchmark(warmup=7)
    def train(ctx):
        x, steps = torch.ones(1), itertools.count()
        def step():
            number = next(steps)
            ctx.mark("data")
            time.sleep(0.1 if number % 8 == 0 else 0)  # as when eight workers deliver at once
            ctx.mark("forward")
            time.sleep(0.002)
            ctx.mark('the "log"')
            if number % 5 == 0:
                x.item()
            return x + 1
        return stepbench.Step(step)
"""


def test_each_stage_gets_its_time_syncs_and_operators(workspace):
    workspace.write({"suites/toy.py": SUITE})
    code, output, found = workspace.record(
        "profile", "toy", "--device", "cpu", "--steps", 4, "--out", "../out"
    )
    profile, folder = found["toy/train"], workspace.home / "out/toy/train"
    assert code == 0
    assert min(profile["stage_seconds"]["data"]) >= 0.02
    assert profile["stage_syncs"] == {"log": {"suites/toy.py:13": 1}}
    assert profile["stage_issued"] == {"forward": 3, "log": 1}
    assert "suites/toy.py:13 (log)" in output
    assert "aten::matmul" in output
    assert {work["operator"]: work["flop"] for work in profile["work"]}["aten::mm"] == 2 * 8 * 8 * 8192
    trace = json.loads((folder / "trace.json").read_text())
    assert "stage: forward" in {event["name"] for event in trace["traceEvents"]}
    scalars = EventAccumulator(str(folder)).Reload().Scalars("seconds/data")
    assert [point.value for point in scalars] == pytest.approx(profile["stage_seconds"]["data"])


def test_what_only_some_steps_do_is_in_its_stage_which_may_have_any_name(workspace):
    workspace.write({"suites/toy.py": UNEVEN})
    code, output, found = workspace.record("profile", "toy", "--device", "cpu")
    profile = found["toy/train"]
    assert (code, profile["bound"]) == (0, "input")
    assert 'the "log"' in profile["stage_seconds"]
    assert profile["stage_syncs"] == {'the "log"': {"suites/toy.py:15": 0.2}}
    assert float(re.search(r"^data .* ([\d.]+)%", output, re.MULTILINE)[1]) > 60
    assert "Rare slow steps" not in output


def test_a_suite_with_data_for_thirty_steps_has_a_profile(workspace):
    limited = SUITE.replace("def step():", "def step(batches=iter(range(30))):")
    workspace.write({"suites/toy.py": limited.replace("time.sleep(0.02)", "next(batches)")})
    code, output, found = workspace.record("profile", "toy", "--device", "cpu")
    assert (code, len(found["toy/train"]["stage_seconds"]["data"])) == (0, 10), output
    assert "as more steps gave StopIteration" in output


def test_the_naive_table_is_labelled(workspace):
    workspace.write({"suites/toy.py": SUITE})
    _, output, found = workspace.record(
        "profile", "toy", "--steps", 1, "-u", "profile_sync=False", "--html", "../page.html"
    )
    assert not found["toy/train"]["synchronised"]
    assert "NAIVE" in output
    assert "NAIVE" in (workspace.home / "page.html").read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(("synchronise", "charged"), [(True, "forward"), (False, "log")])
def test_gpu_work_is_charged_to_its_stage_only_when_synchronised(workspace, synchronise, charged):
    workspace.write({"suites/toy.py": SUITE})
    profile = workspace.record("profile", "toy", "-u", f"profile_sync={synchronise}")[2]["toy/train"]
    assert max(("forward", "log"), key=lambda s: statistics.median(profile["stage_seconds"][s])) == charged
    assert profile["gpu_busy_seconds"] > 0
    product = profile["work"][0]
    assert (product["operator"], product["flop"]) == ("aten::mm", 2 * 8192**3)
    assert 0.5 < product["seconds"] / profile["gpu_busy_seconds"] <= 1
    assert profile["stage_issued"]["forward"] >= 2
    assert profile["stage_syncs"] == {"log": {"suites/toy.py:13": 1}}
