"""The real gate on real repositories. Slowdowns are so large that no machine's noise hides them."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from stepbench.compare import room, turns
from stepbench.core import scratch
from stepbench.core.project import Project
from stepbench.core.side import Side
from stepbench.gate import running, verdict
from stepbench.gate.preparing import Request, prepare
from stepbench.source import checkouts

SUITE = """
    import stepbench
    import mypackage, models.net, farpackage

    @stepbench.benchmark()
    def train(ctx):
        return stepbench.Step(lambda: [mypackage.step(), models.net.VALUE, farpackage.VALUE])
"""
PACKAGE = """
    import time, torch
    def step():
        time.sleep({seconds})
        loss = torch.tensor(1.0)
        {extra}
        return loss
"""
# What setuptools installs for an editable package that is in neither the root nor src/.
FINDER = """
import sys
from importlib.util import spec_from_file_location
class Finder:
    def find_spec(self, name, path=None, target=None):
        return spec_from_file_location(name, {path!r}) if name == "farpackage" else None
sys.meta_path.append(Finder())
"""


def sources(seconds=0.005, extra="", value=1):
    return {
        "suites/toy.py": SUITE,
        "src/mypackage/__init__.py": PACKAGE.format(seconds=seconds, extra=extra),
        "models/net.py": f"VALUE = {value}",
        "python/lib/farpackage/__init__.py": f"VALUE = {value}",
    }


def suite(**bodies):
    functions = (f"@stepbench.benchmark()\ndef {name}(ctx):\n    {body}\n" for name, body in bodies.items())
    return {"suites/toy.py": "import os, pathlib, time, torch, stepbench\n" + "".join(functions)}


def snapshot(root):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in root.rglob("*")}


def test_each_side_runs_its_own_code_and_the_repository_is_untouched(workspace):
    workspace.commit(sources() | {"uv.lock": "torch==1"})
    workspace.write(sources(0.03, "loss.item(); torch.ones(1 << 26)", 2) | {"uv.lock": "torch==2"})
    workspace.git("add", "models")
    # An editable install of the working tree. stepbench's own `models` is importable too.
    site = workspace.home / "site"
    site.mkdir()
    (site / "sitecustomize.py").write_text(
        FINDER.format(path=f"{workspace.root}/python/lib/farpackage/__init__.py")
    )
    workspace.env["PYTHONPATH"] = f"{site}:{workspace.root}/src:{Path(__file__).parents[2]}"
    before = snapshot(workspace.root)
    code, output, found = workspace.record("gate", "main", "--device", "cpu", "--markdown", "../gate.md")
    entry = found["toy/train"]
    assert (entry["base"]["outputs"][0], entry["head"]["outputs"][0]) == ([1, 1, 1], [1, 2, 2])
    assert entry["base"]["imported"] == sorted(sources())
    assert (code, entry["verdict"]) == (4, "changed")
    assert 1.03 < entry["interval"][0] <= entry["ratio"] <= entry["interval"][1]
    statuses = {line["check"]: line["status"] for line in entry["lines"]}
    assert [statuses[check] for check in ("time", "syncs", "memory")] == ["regression"] * 3
    assert "+1 at src/mypackage/__init__.py:6  loss.item()" in output
    assert "aten::ones: absent ->" in output
    assert "the lock changed" in (workspace.home / "gate.md").read_text()
    assert snapshot(workspace.root) == before
    assert not list(workspace.tmp.glob("stepbench-*"))


def test_benchmarks_that_come_go_and_fail(workspace):
    fine, skip = "return stepbench.Step(lambda: 1.0)", "raise stepbench.Skip('no card')"
    workspace.commit(suite(gone=fine, retired=fine, skips=fine, diverges=fine, resized=fine, never=skip))
    head = suite(
        skips=skip,
        diverges="return stepbench.Step(lambda: float('inf'))",
        resized="return stepbench.Step(lambda: 1.0, items=2)",
        never=skip,
        added=fine,
    )
    workspace.commit(head, "Rework\n\nStepbench-Accept: toy/retired removal nobody trains it\n\nMore text.")
    code, output, found = workspace.record("gate", "HEAD~", "HEAD", "--device", "cpu")
    assert code == 2
    assert {name.removeprefix("toy/"): entry["verdict"] for name, entry in found.items()} == {
        "gone": "error",
        "retired": "pass",
        "skips": "error",
        "diverges": "error",
        "resized": "inconclusive",
        "added": "new",
    }
    for text in ("nobody trains it", "items 1 -> 2", "non-finite", "toy/never cannot run here: no card"):
        assert text in output


def test_copies_that_do_not_fit_together_take_turns(workspace):
    text = f"""
        import fcntl, time, torch, stepbench

        @stepbench.benchmark()
        def big(ctx):
            memory = open({str(workspace.home / "memory")!r}, "w")
            try:
                fcntl.flock(memory, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise torch.OutOfMemoryError("CUDA out of memory") from None
            return stepbench.Step(lambda: time.sleep(0.01), close=memory.close)
    """
    workspace.commit({"suites/toy.py": text})
    code, output, found = workspace.record("gate", "HEAD", "--device", "cpu", "--budget", 1)
    assert (code, found["toy/big"]["alternation"], len(found["toy/big"]["pairs"])) == (3, "processes", 1)
    assert "two copies do not fit" in output
    assert "a larger --budget" in output


@pytest.mark.parametrize(("places", "crowded"), [(6, False), (2, True)])
def test_pairs_that_start_together_give_the_verdict_or_start_alone(workspace, monkeypatch, places, crowded):
    text = f"""
        import fcntl, time, stepbench

        def take_a_place():
            for place in range({places}):
                file = open(f"{workspace.home}/place{{place}}", "w")
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    return file
                except OSError:
                    continue
            raise MemoryError

        @stepbench.benchmark()
        def train(ctx):
            return stepbench.Step(lambda: time.sleep(0.02), close=take_a_place().close)
    """
    workspace.commit({"suites/toy.py": text})
    monkeypatch.setattr(room, "pairs_at_once", lambda case: 3 if case.pairs else 1)
    monkeypatch.setattr(running, "LOOK_SECONDS", 0.5)
    monkeypatch.setattr(turns, "FEWEST_SECONDS", 0.1)
    template = Side(Project(workspace.root), size="smoke", device="cpu")
    request = Request(checkouts.repository(workspace.root), "HEAD", "HEAD", template, limits={"threshold": 1})
    counts = []
    with prepare(request) as prepared:
        gate = running.run(prepared, lambda case: counts.append(len(case.pairs)))
    (judgement,) = verdict.judge(gate)
    assert judgement.verdict == "pass"
    assert counts[:3] == [1, 1, 2] if crowded else counts[:2] == [1, 4]
    assert any("started together failed" in line.text for line in judgement.lines) == crowded


def test_calibration_plants_its_slowdown(workspace):
    # Work of a fixed length: with one pair, a process's own speed would be in the ratio.
    spin = "next(0 for end in [time.thread_time() + 0.01] for _ in range(10**9) if time.thread_time() > end)"
    workspace.commit(suite(train=f"import time; return stepbench.Step(lambda: {spin})"))
    flags = ("--rounds", 1, "--slowdowns", "100%", "--budget", 1, "--device", "cpu")
    code, output, found = workspace.record("gate", "--calibrate", *flags)
    assert code == 0
    assert (found["toy/train"]["slowdown"], found["toy/train"]["ratio"]) == (1, pytest.approx(2, abs=0.3))
    assert "0 false alarm(s) in 1 no-op gates" in output


def test_two_gates_run_at_once_and_a_killed_one_is_cleaned_up(workspace, monkeypatch):
    started = f"pathlib.Path('{workspace.home}', f'{{os.getpid()}}.pid').touch()"
    workspace.commit(suite(train=f"{started}; return stepbench.Step(lambda: time.sleep(0.3))"))
    killed, interrupted = (workspace.start("gate", "HEAD", "--device", "cpu") for _ in range(2))
    workspace.wait_for(lambda: len(list(workspace.home.glob("*.pid"))) >= 4)
    monkeypatch.setattr("tempfile.tempdir", str(workspace.tmp))

    def left_after_a_sweep():
        with scratch.folder():
            return len(list(workspace.tmp.glob("stepbench-*"))) - 1

    assert left_after_a_sweep() == 2
    killed.send_signal(signal.SIGKILL)
    killed.communicate()
    assert left_after_a_sweep() == 1
    interrupted.send_signal(signal.SIGINT)
    assert "verdict: " in interrupted.communicate()[0]
    assert interrupted.returncode == 130
    assert not list(workspace.tmp.glob("stepbench-*"))
    workspace.wait_for(lambda: not workspace.processes(), seconds=20)


def test_what_cannot_be_gated_says_what_to_do(workspace):
    def refusal(*arguments):
        code, output = workspace.run("gate", *arguments)
        assert (code, output.count("\n")) == (2, 1)
        return output

    assert "not in a git repository" in refusal("main")
    workspace.commit({"a": ""})
    assert "neither side has a suite" in refusal("main")
    workspace.commit(suite(train="pass"))
    assert "'mian' is not a commit in this repository. Check the name" in refusal("mian")
    assert "no benchmark matches 'nothing'" in refusal("main", "-b", "nothing")
    workspace.git("clone", "-q", "--depth=1", f"file://{workspace.root}", "../shallow")
    assert "git fetch --unshallow" in refusal("HEAD~", "--project", "../shallow")


def test_a_checkout_has_submodules_and_linked_data(workspace, tmp_path):
    workspace.commit({"lib.py": "old"})
    shutil.move(workspace.root, tmp_path / "library")
    workspace.root.mkdir()
    workspace.commit(
        {"ml/suites/toy.py": "", ".gitignore": "data\nbuild", "ml/data/x": "1", "ml/build/y": "2"}
    )
    workspace.git(
        "-c", "protocol.file.allow=always", "submodule", "add", "-q", str(tmp_path / "library"), "lib"
    )
    commit = workspace.commit({})
    workspace.write({"lib/lib.py": "new"})
    repository = checkouts.repository(workspace.root / "ml")
    for revision, text in [(commit, "old"), (None, "new")]:
        project = repository.check_out(revision, tmp_path / text, links=["data"])
        assert (project.checkout / "lib/lib.py").read_text() == text
        assert sorted(path.name for path in project.root.iterdir()) == ["data", "suites"]
        assert (project.root / "data/x").read_text() == "1"


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_is_valid():
    workflow = Path(__file__).parents[2] / ".github/workflows/gate.yml"
    done = subprocess.run(["actionlint", workflow], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")


def test_sides_whose_threads_would_share_cores_warm_up_in_turn(workspace):
    suite = f"""
        import itertools, os, time
        import stepbench

        @stepbench.benchmark()
        def train(ctx):
            steps = itertools.count()

            def run():
                if next(steps) == 0:
                    os.mkdir({str(workspace.home / "busy")!r})
                    time.sleep(1)
                    os.rmdir({str(workspace.home / "busy")!r})

            return stepbench.Step(run)
    """
    workspace.commit({"suites/toy.py": suite})
    _, output, found = workspace.record("gate", "HEAD", "--threads", os.cpu_count(), "--budget", 1)
    assert len(found["toy/train"]["pairs"]) >= 1, output
