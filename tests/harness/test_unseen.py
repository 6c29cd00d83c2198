"""What would once have given a wrong figure, or none, through the real command."""

import textwrap

import pytest

SUITE = """
    import itertools, time, torch, stepbench
    from concurrent.futures import ThreadPoolExecutor

    @stepbench.benchmark()
    def threaded(ctx):
        pool, weight = ThreadPoolExecutor(1), torch.ones(4, requires_grad=True)
        def train():
            loss = weight.square().sum()
            loss.backward()
            return loss.item()
        return stepbench.Step(lambda: pool.submit(train).result())

    @stepbench.benchmark()
    def generator(ctx):
        def run():
            yield time.sleep(1)
        return stepbench.Step(run)

    @stepbench.benchmark()
    def skipped_frame(ctx):
        def like_inductor_on_a_t4(graph, inputs):
            raise torch._dynamo.exc.SkipFrame("BF16 is not supported")
        double = torch.compile(lambda x: x * 2, backend=like_inductor_on_a_t4)
        return stepbench.Step(lambda: double(torch.ones(1)))

    @stepbench.benchmark()
    def bypassed(ctx):
        model = torch.compile(torch.nn.Linear(1, 1), backend="eager")
        return stepbench.Step(lambda: model.weight.sum())

    @stepbench.benchmark()
    def collects(ctx):
        steps = itertools.count()
        return stepbench.Step(lambda: time.sleep(0.1 if next(steps) % 4 == 0 else 0.002))
"""
VARIANTS = """
    import fcntl, time, stepbench

    @stepbench.benchmark(variants=["slow", "quick"])
    def drifting(ctx):
        def step():
            # The whole machine slows, to a quarter of its speed in each four seconds.
            time.sleep((0.02 if ctx.variant == "slow" else 0.01) * 2 ** abs(time.time() % 8 / 2 - 2))
        return stepbench.Step(step)

    @stepbench.benchmark(variants=["one", "other"])
    def exclusive(ctx):
        lock = open("../lock", "w")
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return stepbench.Step(lambda: time.sleep(0.01), close=lock.close)
"""
OLD_DRIVER = """
    import pynvml, torch

    def refuse(*arguments):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    torch.cuda.is_available = lambda: False
    torch.cuda.device_count = lambda: 1
    torch.cuda.init = torch.cuda.get_device_name = refuse
    torch.version.cuda = "13.0"
"""


@pytest.fixture(scope="module")
def ran(shared_workspace):
    shared_workspace.write({"suites/toy.py": SUITE})
    _, output, results = shared_workspace.record("run", "--device", "cpu")
    return results | {"output": output}


def test_a_step_that_trains_in_another_thread_is_seen(ran):
    assert ran["toy/threaded"]["sync_sites"] == {"suites/toy.py:11": 1}
    assert ran["toy/threaded"]["counts"]["operators"] >= 4


@pytest.mark.parametrize(
    ("name", "cause"),
    [("toy/generator", "returned a generator"), ("toy/skipped_frame", "fell back to eager")],
)
def test_work_that_did_not_run_as_asked_has_no_figure(ran, name, cause):
    assert (ran[name]["status"], ran[name]["mean"]) == ("error", None)
    assert cause in ran[name]["reason"]


def test_a_model_that_is_compiled_in_name_only_is_said_to_be(ran):
    assert "made no graph" in ran["toy/bypassed"]["warnings"][0]
    assert "made no graph" not in str(ran["toy/threaded"]["warnings"])


def test_throughput_rests_on_total_time(ran):
    result = ran["toy/collects"]
    assert result["throughput"] == pytest.approx(len(result["seconds"]) / sum(result["seconds"]))
    assert (result["period"]["steps"], len(result["seconds"]) % 4) == (4, 0)
    assert "every 4th step takes" in ran["output"]


def test_variants_take_turns_unless_they_cannot_run_together(workspace):
    workspace.write({"suites/toy.py": VARIANTS})
    code, output, results = workspace.record("run", "--device", "cpu", "--pairs", 1)
    paired = results["toy/drifting/quick"]["paired"]
    assert (code, paired["ratio"]) == (0, pytest.approx(2, rel=0.2))
    assert f"({paired['interval'][0]:.2f}-{paired['interval'][1]:.2f})*" in output
    assert (results["toy/exclusive/other"]["status"], results["toy/exclusive/other"]["paired"]) == (
        "ok",
        None,
    )
    assert "toy/exclusive/other: not timed in turns" in output


def test_with_four_pairs_the_interval_is_over_processes(workspace):
    workspace.write({"suites/toy.py": VARIANTS})
    _, output, results = workspace.record("run", "--device", "cpu", "--steps", 4, "--pairs", 4)
    for name in ("toy/drifting/quick", "toy/exclusive/other"):
        result = results[name]
        assert (result["paired"]["pairs"], len(result["turns"]), len(result["seconds"])) == (4, 4, 4)
    assert results["toy/exclusive/other"]["paired"]["ratio"] == pytest.approx(1, rel=0.3)
    assert "*" not in output and "not timed in turns" not in output


def test_a_fixed_number_of_steps_needs_little_more_data(workspace):
    suite = """
        import torch, stepbench

        @stepbench.benchmark()
        def train(ctx):
            batches = iter(torch.utils.data.DataLoader(range(16), num_workers=1))
            return stepbench.Step(lambda: next(batches))
    """
    workspace.write({"suites/toy.py": suite})
    code, output, results = workspace.record("run", "--device", "cpu", "--steps", 10)
    assert (code, len(results["toy/train"]["seconds"])) == (0, 10)
    assert "timed with no lead-in" in output


def with_site(workspace, files):
    for name, text in files.items():
        (workspace.home / name).write_text(textwrap.dedent(text))
    workspace.env["PYTHONPATH"] = f"{workspace.home}:{workspace.env.get('PYTHONPATH', '')}".rstrip(":")


@pytest.mark.parametrize("command", ["run", "doctor"])
def test_a_driver_that_is_too_old_is_named(workspace, command):
    workspace.write({"suites/toy.py": SUITE})
    with_site(workspace, {"sitecustomize.py": OLD_DRIVER})
    code, output = workspace.run(command)
    assert (code, "needs driver 580" in output, "Traceback" in output) == (2, True, False)


@pytest.mark.parametrize(
    "broken", ["import no_such_module", "raise OSError('bad ELF')", "raise SystemExit(1)"]
)
def test_a_broken_dependency_is_an_error_and_no_regression(workspace, broken):
    with_site(workspace, {"psutil.py": broken})
    assert workspace.run("gate", "main")[0] == 2


def test_a_worker_needs_only_torch(workspace):
    only_in_workers = "import sys\nif '-c' in sys.orig_argv: sys.modules.update(dict.fromkeys({}))"
    absent = ["numpy", "psutil", "msgspec", "rich", "scipy", "pynvml", "jinja2"]
    with_site(workspace, {"sitecustomize.py": only_in_workers.format(absent)})
    workspace.write({"suites/toy.py": SUITE})
    workspace.commit({})
    _, output, found = workspace.record(
        "gate", "HEAD", "-b", "toy/threaded", "--device", "cpu", "--budget", 1
    )
    assert len(found["toy/threaded"]["pairs"]) == 1, output
