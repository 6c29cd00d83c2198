"""The real command. A rank takes seconds to start, so each run shows several things."""

import json
import os
import signal
import socket
from pathlib import Path

import psutil
import pytest

from stepbench.ddp.joining import loopback

ROOT = Path(__file__).resolve().parents[2]
QUICK = ("--device", "cpu", "--steps", 3, "--warmup", 1)
SUITE = """
    import os, signal, time
    from dataclasses import dataclass
    from pathlib import Path
    import torch
    import stepbench

    @dataclass(frozen=True)
    class Options:
        micro_batch: int = 2
        accum: int = 1
        fault: str = ""

    def misbehave(fault):
        if fault == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise ValueError("bad batch")
        if fault == "memory":
            torch.empty(1 << 60, dtype=torch.uint8)
        if fault == "hang":
            Path(f"hanging-{os.getpid()}").touch()
            time.sleep(3600)

    @stepbench.benchmark(unit="row", options=Options)
    def train(ctx):
        o, calls = ctx.options, []
        model = torch.nn.Linear(4, 1).to(ctx.device)
        x = torch.randn(o.micro_batch, 4).to(ctx.device) + ctx.rank

        def accumulate(module, weight):
            calls.append(1)
            if ctx.shares and ctx.rank == len(ctx.shares) - 1 and len(calls) == 3:
                misbehave(o.fault)
            loss = (model if o.fault == "bypass" else module)(x).square().mean() * weight
            loss.backward()
            return loss

        def update():
            for parameter in model.parameters():
                parameter.data -= 0.01 * parameter.grad
            model.zero_grad()

        def run():
            losses = [accumulate(model, 1 / o.accum) for _ in range(o.accum)]
            update()
            return sum(losses)

        parallel = stepbench.Parallel(model, accumulate, update)
        return stepbench.Step(run=run, items=o.micro_batch * o.accum, parallel=parallel)
"""


@pytest.fixture
def own(workspace):
    workspace.write({"suites/own.py": SUITE})
    yield workspace
    workspace.wait_for(lambda: not workspace.processes(), 20)


def test_a_user_s_step_on_three_balanced_ranks(own):
    page = own.home / "page.html"
    split = (
        "--balance",
        "auto",
        "--global-batch",
        11,
        "--simulate-speeds",
        "30,21,15",
        "-u",
        "micro_batch=3,3,1",
    )
    code, output, found = own.record("ddp", "own", "--nproc", 3, *QUICK, *split, "--html", page)
    assert code == 0, output
    entry = found["own/train"]
    assert (entry["status"], entry["items"], entry["weight_spread"], entry["backend"]) == (
        "ok",
        11,
        0,
        "gloo",
    )
    assert len(entry["seconds"]) == 3 and entry["outputs"][-1] < entry["outputs"][0]
    assert sum(rank["micro_batch"] * rank["accum"] for rank in entry["ranks"]) == 11
    assert [rank["trials"]["sizes"][-1] for rank in entry["ranks"]] == [3, 3, 1]
    for text in (output, page.read_text()):
        assert "does not hide" in " ".join(text.split())
        assert "SIMULATION" in text and "Projection" in text and "-u accum=" in text
    assert not list(own.tmp.glob("stepbench-scratch-*"))


def test_two_torchrun_nodes_train_micropllm_as_one_process_does(workspace):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    workspace.env |= loopback()
    model = ("micropllm/train/tuned", "--size", "smoke", "--project", ROOT, "--warmup", 2, "--steps", 2)
    model += ("--device", "cpu")
    command = ("-m", "stepbench", "ddp", *model, "-u", "micro_batch=2,1")
    command += ("--balance", "equal", "--global-batch", 5, "--short-last")
    meet = ("--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={port}", "--local-addr=127.0.0.1")
    nodes = [
        workspace.start(
            *meet, f"--node-rank={n}", *command, "--json", f"{n}.json", module="torch.distributed.run"
        )
        for n in range(2)
    ]
    for node in nodes:
        output = node.communicate()[0]
        assert node.returncode == 0 and "2 rank(s) over gloo" in output, output
        assert "-u micro_batch=2,1 -u accum=2,2 -u last_micro_batch=1,1" in output
    assert not (workspace.root / "1.json").exists()
    (entry,) = json.loads((workspace.root / "0.json").read_text())["benchmarks"]
    alone = workspace.record("run", *model, "-u", "micro_batch=5", "-u", "accum=1")[2][entry["name"]]
    assert entry["items"] == alone["items"] and entry["weight_spread"] == 0
    assert entry["outputs"][:3] == pytest.approx(alone["outputs"], rel=1e-5)
    assert entry["hours"] == pytest.approx(2.8e9 / entry["throughput"] / 3600)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "rank 1, in step 3: the worker was killed by SIGKILL"),
        ("hang", "rank 1 hung in step 3: no progress for 5 s"),
        ("bypass", "the ranks' weights differ"),
    ],
)
def test_a_faulty_rank_ends_the_run(own, fault, message):
    code, output, found = own.record(
        "ddp", "own", "--nproc", 2, *QUICK, "--timeout", 5, "-u", f"fault={fault}"
    )
    entry = found["own/train"]
    assert (code, entry["status"], entry["seconds"]) == (2, "error", [])
    assert message in entry["reason"] and message in output and "Traceback" not in output
    assert entry["weight_spread"] > 0 if fault == "bypass" else entry["weight_spread"] is None


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["micropllm/train/tuned", "leire/train/gather", "detector/train/tuned"])
@pytest.mark.parametrize("sizes", ["3,2", "4,3,2"])
def test_uneven_nccl_ranks_on_one_card(workspace, name, sizes):
    option = "batch_size" if name.startswith("detector") else "micro_batch"
    given = ["--size", "small", "--steps", 10, "--project", ROOT, "-u", f"{option}={sizes}"]
    if name.startswith("micropllm"):
        given += ["-u", "context=256"]
    code, output, found = workspace.record(
        "ddp", name, "--share-gpu", "--nproc", sizes.count(",") + 1, *given
    )
    assert code == 0 and "SHARED CARD" in output, output
    assert (found[name]["backend"], found[name]["weight_spread"]) == ("nccl", 0)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("crash", "rank 2, in step 3: the worker was killed by SIGKILL"),
        ("raise", "rank 2, in step 3: ValueError: bad batch"),
        ("hang", "rank 2 hung in step 3: no progress for 10 s"),
    ],
)
def test_a_faulty_nccl_rank_ends_the_run(own, fault, message):
    code, output = own.run("ddp", "own", "--share-gpu", "--nproc", 3, "--timeout", 10, "-u", f"fault={fault}")
    assert code == 2 and message in output, output


def test_a_second_run_gets_a_port_and_a_killed_run_leaves_no_process(own):
    first = own.start("ddp", "own", "--nproc", 1, *QUICK, "--timeout", 600, "-u", "fault=hang")
    own.wait_for(lambda: list(own.root.glob("hanging-*")), 300)
    code, output = own.run("ddp", "own", "--nproc", 1, *QUICK, "-u", "fault=memory")
    first.send_signal(signal.SIGKILL)
    first.communicate()
    assert code == 2 and "rank 0, in step 3: out of memory" in output


@pytest.mark.parametrize(
    ("fault", "message"),
    [("raise", "rank 1, in step 3: ValueError: bad batch"), ("hang", "rank 1 hung in step 3")],
)
def test_a_faulty_rank_is_named_under_the_users_torchrun(own, fault, message):
    own.env |= loopback()
    meet = (
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    )
    command = ("-m", "stepbench", "ddp", "own", *QUICK, "--timeout", 3, "-u", f"fault={fault}")
    node = own.start(*meet, *command, "--json", "ended.json", module="torch.distributed.run")
    output = node.communicate()[0]
    (entry,) = json.loads((own.root / "ended.json").read_text())["benchmarks"]
    assert node.returncode and message in output and entry["reason"].startswith(message)


def test_a_list_of_the_wrong_length_is_refused_at_once(own):
    code, output = own.run("ddp", "own", "--nproc", 3, "-u", "accum=10,7")
    assert code == 2
    assert (
        output == "stepbench: -u accum=10,7: 2 values for 3 rank(s); give one value, or one for each rank\n"
    )


def test_the_benchmarks_run_with_their_ranks_in_one_process_group(workspace):
    path = workspace.home / "record.json"
    run = workspace.start(
        "run", "ddp", "--project", ROOT, "--size", "smoke", "--device", "cpu", "--json", path
    )

    def helper_joined():
        try:
            workers = [
                p
                for p in psutil.Process(run.pid).children(recursive=True)
                if "serve(" in "".join(p.cmdline())
            ]
            return len(workers) == 2 and len({os.getpgid(p.pid) for p in workers}) == 1
        except (psutil.Error, ProcessLookupError):
            return False

    workspace.wait_for(helper_joined, 300)
    output = run.communicate()[0]
    assert run.returncode == 0, output
    found = {entry["name"]: entry for entry in json.loads(path.read_text())["benchmarks"]}
    step, summed = found["ddp/step"], found["ddp/all_reduce"]
    assert step["precision"] == "fp32"
    assert step["metrics"]["weight_spread"] == 0 and step["workload"]["ranks"] == 2
    assert (
        step["items"]
        == 2 * step["options"]["accum"] * step["options"]["micro_batch"] * step["options"]["context"]
    )
    assert summed["items"] == 1 << 20 and summed["outputs"][0] == summed["outputs"][-1]
    workspace.wait_for(lambda: not workspace.processes(), 20)
