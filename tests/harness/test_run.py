"""`stepbench run` on a user's project, through the real command."""

import json
import signal
import statistics
import subprocess
import sys

import pytest

SUITE = """
    import os, signal, time
    from dataclasses import dataclass
    import torch, stepbench

    @dataclass(frozen=True)
    class Options:
        batch: int = stepbench.option(64, "rows", small=4, minimum=1)

    @stepbench.benchmark(unit="row", variants=("plain", "fast"), options=Options, switch_above=1.5)
    def train(ctx):
        x, calls = torch.randn(ctx.options.batch), []
        def step():
            calls.append(1)
            time.sleep(0.3 if len(calls) == 1 else 0.04 if ctx.variant == "plain" else 0.001)
            if ctx.variant == "plain":
                x.sum().item()
            return x.sum() * len(calls)
        return stepbench.Step(step, len(x), flops=1e6, metrics=lambda: {"note": "<script>[red]"})

    @stepbench.benchmark()
    def diverges(ctx):
        losses = iter([1.0] * 5 + [float("nan")] * 99)
        return stepbench.Step(lambda: {"loss": torch.tensor(next(losses))})

    @stepbench.benchmark()
    def crashes(ctx):
        return stepbench.Step(lambda: os.kill(os.getpid(), signal.SIGSEGV))

    @stepbench.benchmark()
    def starves(ctx):
        torch.empty(1 << 60, dtype=torch.uint8)

    @stepbench.benchmark(unavailable=lambda ctx: stepbench.missing("no_such_module"))
    def absent(ctx):
        raise AssertionError

    @stepbench.benchmark(unit="B")
    def size(ctx):
        return stepbench.Quantity(1234)
"""
HANGS = """
    import pathlib, subprocess, time, stepbench

    @stepbench.benchmark()
    def first(ctx):
        return stepbench.Step(lambda: 1.0)

    @stepbench.benchmark()
    def hangs(ctx):
        subprocess.Popen(["sleep", "600"])
        pathlib.Path("../hanging").touch()
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def ran(shared_workspace):
    files = {"suites/toy.py": SUITE, "suites/broken.py": "import nowhere", "uv.lock": "torch"}
    commit = shared_workspace.commit(files)
    page = shared_workspace.home / "page.html"
    code, output, results = shared_workspace.record(
        "run", "--device", "cpu", "--steps", 6, "--pairs", 1, "--html", page
    )
    return {"code": code, "output": output, "results": results, "page": page.read_text(), "commit": commit}


def test_one_run_gives_everything(ran):
    plain = ran["results"]["toy/train/plain"]
    assert (plain["status"], plain["items"], len(plain["seconds"])) == ("ok", 4, 6)
    assert min(plain["seconds"]) >= 0.04
    assert plain["first_step_seconds"] >= 0.3
    assert len(plain["warmup_seconds"]) == 2
    assert plain["median"] == statistics.median(plain["seconds"])
    assert plain["interval"] == [min(plain["seconds"]), max(plain["seconds"])]
    assert plain["mean"] == statistics.fmean(plain["seconds"])
    assert plain["throughput"] == 4 / plain["mean"]
    assert (plain["flops_per_second"], plain["mfu"]) == (1e6 / plain["mean"], "unknown")
    paired = ran["results"]["toy/train/fast"]["paired"]
    assert paired["against"] == "toy/train/plain"
    assert paired["interval"][0] < paired["ratio"] < paired["interval"][1]
    assert plain["memory"]["peak"] > 50 << 20
    assert plain["sync_sites"] == {"suites/toy.py:17": 1}
    assert plain["counts"] == {"operators": 4}
    assert plain["outputs"] == pytest.approx([plain["outputs"][0] * n for n in (1, 2, 3)])
    assert plain["outputs"] == ran["results"]["toy/train/fast"]["outputs"]
    assert ran["results"]["toy/size"]["value"] == 1234
    assert "recommendation: toy/train: " in ran["output"]


@pytest.mark.parametrize(
    ("name", "status", "cause"),
    [
        ("toy/diverges", "error", "non-finite loss: step 6"),
        ("toy/crashes", "error", "SIGSEGV"),
        ("toy/starves", "error", "out of memory"),
        ("toy/absent", "skipped", "pip install no_such_module"),
        ("broken", "error", "No module named 'nowhere'"),
    ],
)
def test_a_failure_costs_one_benchmark_and_names_its_cause(ran, name, status, cause):
    result = ran["results"][name]
    assert (ran["code"], result["status"], result["seconds"], result["median"]) == (2, status, [], None)
    assert cause in result["reason"]
    assert cause in ran["output"]
    assert "Traceback" not in ran["output"]


def test_it_records_its_source_and_leaves_the_tree_alone(ran, shared_workspace):
    found = json.loads((shared_workspace.home / "record.json").read_text())["environment"]
    assert (found["commit"], found["dirty"], len(found["lock"])) == (ran["commit"], False, 16)
    assert found["packages"]["torch"].startswith("2.")
    assert shared_workspace.git("status", "--porcelain", "--ignored") == ""


def test_users_text_stays_text_and_the_page_stands_alone(ran):
    assert "note: <script>[red]" in ran["output"]
    assert "&lt;script&gt;[red]" in ran["page"]
    assert ran["page"].count("<svg") == 4  # a bar and the step times, for each variant
    assert "<script" not in ran["page"]
    assert "://" not in ran["page"]


def test_a_saved_run_is_shown_again(ran, shared_workspace):
    code, output = shared_workspace.run("show", "../record.json")
    assert code == 0
    assert output.strip() in ran["output"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["toy/trian"], "no benchmark matches 'toy/trian'. The nearest is 'toy/train'"),
        (["toy", "-u", "bacth=1"], "The nearest is 'batch'"),
        (["toy", "-u", "batch=0"], "-u batch=0: must be at least 1"),
        (["--device", "cuda:99"], "--device cuda:99"),
        (["--json", "suites"], "cannot write suites: it is a folder"),
        (["--project", "nowhere"], "--project nowhere: is not a folder"),
    ],
)
def test_bad_input_gets_one_message(workspace, arguments, message):
    workspace.write({"suites/toy.py": SUITE})
    code, output = workspace.run("run", *arguments)
    assert (code, output.count("\n")) == (2, 1)
    assert message in output


def test_list_gives_defaults_and_obstacles(workspace):
    workspace.write({"suites/toy.py": SUITE})
    code, output = workspace.run("list", "--size", "smoke")
    assert code == 0
    assert "-u batch=4  rows" in output
    assert "toy/absent  (cannot run here: no_such_module is not installed" in output


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_stopped_run_keeps_its_results_and_leaves_no_process(workspace, number):
    workspace.write({"suites/toy.py": HANGS})
    process = workspace.start("run", "--json", "../run.json")
    workspace.wait_for((workspace.home / "hanging").exists)
    process.send_signal(number)
    process.communicate()
    workspace.wait_for(lambda: not workspace.processes(), seconds=20)
    saved = json.loads((workspace.home / "run.json").read_text())["benchmarks"]
    assert [entry["status"] for entry in saved] == ["ok", "error"]
    assert process.returncode == (130 if number == signal.SIGINT else -number)


def test_a_time_out_is_an_error(workspace):
    workspace.write({"suites/toy.py": HANGS})
    code, _, results = workspace.record("run", "toy/hangs", "--timeout", 2)
    assert (code, results["toy/hangs"]["reason"]) == (2, "timed out after 2 s (see --timeout)")
    workspace.wait_for(lambda: not workspace.processes(), seconds=20)


def test_compiling_while_timed_is_an_error(workspace):
    suite = """
        import itertools, torch, stepbench

        @stepbench.benchmark(variants=("steady", "recompiles", "gives_up"))
        def compiled(ctx):
            torch._dynamo.config.recompile_limit = 2
            sizes = {"steady": [1], "recompiles": [1] * 6 + [2], "gives_up": [1, 2, 3]}[ctx.variant]
            sizes = itertools.cycle(sizes)

            @torch.compile(backend="eager", dynamic=False)
            def total(x):
                x = x * 2
                x.tolist()
                return x.sum()

            return stepbench.Step(lambda: total(torch.ones(next(sizes))))
    """
    workspace.write({"suites/toy.py": suite})
    steady, recompiles, gives_up = workspace.record("run", "--device", "cpu", "--steps", 6)[2].values()
    assert (steady["status"], steady["syncs"]) == ("ok", 1)
    assert "recompiled during timing" in recompiles["reason"]
    assert "size mismatch" in recompiles["reason"]
    assert "fell back to eager" in gives_up["reason"]


def test_the_parent_imports_neither_torch_nor_a_task_runner():
    script = (
        "import sys, stepbench.cli as cli; cli.build_parser(None); light = 'rich' not in sys.modules;"
        "cli.build_parser('run'); cli.build_parser('gate');"
        "print(light, {'torch', 'asv', 'nox'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True set()\n"


def test_doctor_names_what_is_there_and_what_is_not(workspace):
    workspace.env["CXX"] = "no-such-compiler"
    code, output = workspace.run("doctor")
    assert code == 0
    assert "ok     torch 2." in output
    assert "lacks  no-such-compiler on PATH, for torch.compile" in output


@pytest.mark.gpu
def test_gpu_work_is_waited_for_and_counted(workspace):
    suite = """
        import torch, stepbench

        @stepbench.benchmark(variants=("queued", "syncing"))
        def product(ctx):
            x = torch.randn(8192, 8192, device=ctx.device, dtype=torch.bfloat16)
            def step():
                y = x @ x
                if ctx.variant == "syncing":
                    y[0, 0].item()
                    torch.cuda.synchronize()
            return stepbench.Step(step, flops=2 * 8192**3)
    """
    workspace.write({"suites/toy.py": suite})
    queued, syncing = workspace.record("run", "--steps", 100)[2].values()
    assert queued["flops_per_second"] < 5e15, "no card is that fast, so the clock stopped before the work did"
    assert (queued["syncs"], queued["counts"]["launches"], queued["counts"]["kernels"]) == (0, 1, 1)
    assert syncing["sync_sites"] == {"suites/toy.py:10": 1, "suites/toy.py:11": 1}
    assert queued["memory"]["peak"] >= 2 * 2 * 8192**2
    assert queued["conditions"]["sm_mhz"]["max"] > 0
