"""Changes to loops as people write them, through the real gate.

A small budget gives one pair, which is enough for every check but time. Where a test is about time,
its steps sleep, and it looks at a ratio that no machine's noise brings about or hides.
"""

import json
import signal

import pytest

from stepbench.ddp.joining import loopback

SUITE = """
    import stepbench, work

    @stepbench.benchmark(unit="img")
    def train(ctx):
        return stepbench.Step(work.build(ctx.device), items=8)
"""
LEARNER = """
    import gc, os, time, torch, torch.distributed as dist, torch.nn as nn
    kept = []

    def build(device):
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)
        x, count = torch.randn(8, 64, device=device), 0
        # set-up
        def step():
            nonlocal count
            count += 1
            time.sleep(0.005)
            loss = (model(x) - 3).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if count % 2 == 1: loss.item()
            # more
            return loss.detach()
        return step
"""
THREAD = """
    import queue, threading, time

    def build(device):
        batches = queue.Queue(2)
        def read():
            while True:
                time.sleep(0.005)
                batches.put(1)
        threading.Thread(target=read, daemon=True).start()
        return lambda: (batches.get(), time.sleep(0.02))[0]
"""
WORKERS = """
    import time, torch

    class Storage(torch.utils.data.Dataset):
        def __len__(self):
            return 100_000
        def __getitem__(self, index):
            time.sleep(2 * 0.005)
            return torch.zeros(4)

    def build(device):
        batches = iter(torch.utils.data.DataLoader(Storage(), None, num_workers=2, prefetch_factor=4))
        return lambda: (next(batches), time.sleep(0.02))[0]
"""
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def gated(workspace, base, changes, *flags, budget=1, device="cpu", files=None):
    """The exit code, what was printed, the record's entry, and its lines by check."""
    workspace.commit({"suites/net.py": SUITE, "work.py": base})
    for old, new in changes.items():
        assert old in base
        base = base.replace(old, new)
    workspace.commit({"work.py": base, **(files or {})})
    arguments = ("gate", "HEAD~", "HEAD", "--device", device, "--budget", budget, *flags)
    code, output, found = workspace.record(*arguments)
    entry = found["net/train"]
    return code, output, entry, {line["check"]: line for line in entry["lines"]}


@pytest.mark.parametrize("device", DEVICES)
def test_a_moved_log_a_fused_optimiser_full_buffers_and_a_longer_warm_up_are_no_change(workspace, device):
    workspace.env |= loopback()
    changes = {
        # torch keeps a record of each collective, up to a limit.
        "# set-up": "dist.init_process_group('gloo', store=dist.HashStore(), rank=0, world_size=1)",
        "return loss.detach()": "[dist.all_reduce(torch.zeros(1)) for _ in range(3)]; return loss.detach()",
        "% 2 == 1": "% 2 == 0",
        "lr=1e-6": "lr=1e-6, fused=True",
        "# more": "kept.append(torch.ones(25_000, device=device)); del kept[:-20]",
    }
    longer = {"suites/net.py": SUITE.replace('unit="img"', 'unit="img", warmup=9')}
    *_, lines = gated(workspace, LEARNER, changes, "--memory-threshold", "50%", device=device, files=longer)
    assert [lines[check]["status"] for check in ("results", "syncs", "memory")] == ["pass"] * 3
    assert "0.5 -> 0.5 host syncs" in lines["syncs"]["text"]
    assert "settings" not in lines


@pytest.mark.parametrize(
    ("device", "place"), [("cpu", "host"), pytest.param("cuda", "card", marks=pytest.mark.gpu)]
)
def test_lost_learning_a_rare_sync_a_leak_and_settings_are_each_named(workspace, device, place):
    changes = {
        "optimizer.step()": "kept.append(torch.ones(25_000, device=device))",
        "# more": "if count % 10 == 0: loss.item()",
        "# set-up": "torch.set_float32_matmul_precision('high'); gc.set_threshold(5000)",
    }
    loosened = {"pyproject.toml": "[tool.stepbench]\nthreshold = '500%'\ntolerance = 10\n"}
    code, _, entry, lines = gated(workspace, LEARNER, changes, device=device, files=loosened)
    assert (code, lines["results"]["status"]) == (4, "changed")
    assert "2.weight no longer moves" in lines["results"]["details"]
    assert lines["syncs"]["details"] == ["+0.1 at work.py:19  if count % 10 == 0: loss.item()"]
    assert lines["memory"]["status"] == "regression"
    assert entry["pairs"][0]["head"]["growth"][place] == pytest.approx(100_000, rel=0.05)
    assert "float32_matmul_precision highest -> high" in lines["settings"]["text"]
    assert "thresholds 700,10,10 -> 5000,10,10" in lines["settings"]["text"].replace("2000,", "700,")
    assert (entry["limits"]["threshold"], entry["limits"]["tolerance"]) == (0.03, None)
    assert "threshold 3% -> 500%, tolerance 0.0001 -> 10" in lines["limits"]["text"].replace(
        "0.001", "0.0001"
    )


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("torch.set_num_threads(1)", "torch.set_num_threads not set -> 1"),
        (
            "os.environ['OMP_NUM_THREADS'] = os.environ['MKL_NUM_THREADS'] = '1'",
            "OMP_NUM_THREADS not set -> 1",
        ),
    ],
)
def test_a_thread_count_is_measured_without_the_gates_own(workspace, line, named):
    workspace.env.update(OMP_NUM_THREADS="2", MKL_NUM_THREADS="2")
    _, _, entry, lines = gated(workspace, LEARNER, {"# set-up": line})
    assert (entry["base"]["threads"], entry["head"]["settings"]["torch.get_num_threads"]) == (2, 1)
    assert named in lines["settings"]["text"]


@pytest.mark.parametrize("loader", [THREAD, WORKERS], ids=["thread", "workers"])
def test_a_loader_that_bounds_training_gets_its_true_ratio(workspace, loader):
    _, _, entry, _ = gated(workspace, loader, {"0.005": "0.04"}, budget=5)
    assert entry["ratio"] == pytest.approx(2, rel=0.2)


def test_a_slower_loader_that_stays_hidden_costs_nothing(workspace):
    _, _, entry, _ = gated(workspace, THREAD, {"0.005": "0.015"}, budget=5)
    assert entry["ratio"] == pytest.approx(1, rel=0.2)


def test_a_rare_cost_is_in_the_ratio_and_is_named(workspace):
    _, output, entry, _ = gated(
        workspace, LEARNER, {"# more": "time.sleep(0.5 * (count % 25 == 0))"}, budget=8
    )
    assert entry["ratio"] > 2
    assert "on head, every 25th step takes 5" in output
    assert f"saw {entry['head']['consecutive_steps']} consecutive steps" in output


@pytest.mark.gpu
def test_host_work_costs_only_what_the_card_does_not_hide(workspace):
    overlapping = """
        import time, torch

        def build(device):
            a = torch.randn(8192, 8192, device=device, dtype=torch.bfloat16)
            def step():
                time.sleep(0.001)
                for _ in range(24):
                    b = a @ a
                return b[0, 0]
            return step
    """
    _, _, entry, _ = gated(workspace, overlapping, {"0.001": "0.025"}, budget=5, device="cuda")
    assert entry["ratio"] < 1.3


def test_limits_for_a_name_that_matches_nothing_are_refused(workspace):
    settings = "[tool.stepbench.benchmarks]\n'net/trian'.threshold = '1%'\n'other/x'.threshold = '1%'\n"
    workspace.commit(
        {"suites/net.py": SUITE, "suites/other.py": "", "work.py": "", "pyproject.toml": settings}
    )
    code, output = workspace.run("gate", "HEAD", "-b", "net", "--device", "cpu")
    assert code == 2
    assert (
        "\"net/trian\" matches no benchmark, so its limits do nothing. The nearest is 'net/train'" in output
    )


def test_a_gate_that_is_interrupted_in_a_new_benchmark_saves_no_pass(workspace):
    workspace.commit({})
    hangs = "import time\ndef build(device):\n    open({!r}, 'w')\n    time.sleep(600)"
    workspace.commit({"suites/net.py": SUITE, "work.py": hangs.format(str(workspace.home / "running"))})
    process = workspace.start("gate", "HEAD~", "HEAD", "--json", "../gate.json", "--markdown", "../gate.md")
    workspace.wait_for((workspace.home / "running").exists)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert json.loads((workspace.home / "gate.json").read_text())["verdict"] == "inconclusive"
    assert "gate: inconclusive" in (workspace.home / "gate.md").read_text()
    assert workspace.run("gate", "--from", "../gate.json")[0] == 3
