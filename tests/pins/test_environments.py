"""Environments built by the real uv, from wheels that the tests make."""

import itertools
import shutil
import subprocess
import sys

import pytest
import uv

from stepbench.errors import BadInput
from stepbench.source import checkouts, environments, interpreters, pins

PROJECT = """
    [project]
    name = "mine"
    version = "{version}"
    requires-python = ">=3.11"
    dependencies = ["torch", "pace=={pace}"]
    scripts = {{ train = "mine:main" }}

    [build-system]
    requires = ["uv_build"]
    build-backend = "uv_build"
"""
_copies = itertools.count()


def copy(workspace, commit=None):
    return checkouts.repository(workspace.root).check_out(commit, workspace.home / f"copy{next(_copies)}")


def python_for(workspace, files, extras=()):
    commit = workspace.commit(files)
    return environments.python_for(copy(workspace, commit), commit[:10], extras)


def run_uv(workspace, *arguments):
    subprocess.run([uv.find_uv_bin(), "-q", *arguments], cwd=workspace.root, env=workspace.env, check=True)


def evaluate(python, code):
    return subprocess.run([python, "-I", "-c", code], capture_output=True, text=True)


def test_commits_with_one_lock_share_an_environment(offline, capsys):
    locks = ["torch\npace==1", "# why\r\ntorch\r\n\r\npace==1  # old\r\n", "torch\npace==2", "torch\npace==1"]
    pythons = [
        python_for(offline, {"requirements.txt": lock, "code.py": f"# {n}"}) for n, lock in enumerate(locks)
    ]
    assert pythons[0] == pythons[1] == pythons[3] != pythons[2]
    assert capsys.readouterr().out.count("Installing the packages of") == len(environments.stored()) == 2
    old, new = (interpreters.inspect(python).versions for python in pythons[1:3])
    assert interpreters.differences(old, new) == ["pace 1 -> 2"]


@pytest.mark.parametrize("name", pins.NAMES)
def test_the_projects_own_code_stays_out_of_the_environment(offline, name):
    def release(version, pace):
        offline.write({"pyproject.toml": PROJECT.format(version=version, pace=pace)})
        offline.write({"src/mine/__init__.py": f"VERSION = {version}"})
        if name == "uv.lock":
            run_uv(offline, "lock", "--python", sys.executable)
        elif name == "pylock.toml":
            (offline.home / "in.txt").write_text("-e .")
            run_uv(offline, "pip", "compile", "../in.txt", "--python", sys.executable, "-o", name)
        else:
            offline.write({name: "-e file:."})
        return python_for(offline, {})

    first, second, upgraded = release("1", pace=1), release("2", pace=1), release("2", pace=2)
    assert first == second != upgraded
    assert evaluate(upgraded, "import pace; print(pace.SECONDS)").stdout == "0.012\n"
    assert "No module named 'mine'" in evaluate(first, "import mine").stderr
    assert "mine" not in interpreters.inspect(first).packages
    assert shutil.which(first.replace("bin/python", "bin/train"))


def test_torch_can_come_from_an_extra(offline):
    project = '[project]\nname = "mine"\nversion = "1"\noptional-dependencies = { cpu = ["torch"] }'
    offline.write({"pyproject.toml": project})
    run_uv(offline, "lock", "--python", sys.executable)
    with pytest.raises(BadInput, match=r"from uv\.lock: it does not install torch.*tool\.stepbench\.extras"):
        python_for(offline, {})
    assert "torch" in interpreters.inspect(python_for(offline, {}, ["cpu"])).packages


@pytest.mark.parametrize(
    ("lock", "changed", "counts"),
    [
        ("-r more/base.txt", "more/base.txt", True),
        ("-r more/base.txt", "more/pins.txt", True),
        ("--constraint=more/pins.txt", "more/pins.txt", True),
        ("-e ./vendor/lib[fast]", "vendor/lib/code.py", True),
        ("lib @ file:vendor/lib ; python_version > '3'", "vendor/lib/code.py", True),
        ("-f vendor", "vendor/lib/code.py", True),
        ("torch", ".python-version", True),
        ("vendor", "vendor/lib/code.py", False),
        ("-e .", "vendor/lib/code.py", False),
    ],
)
def test_what_a_lock_refers_to_is_part_of_it(workspace, lock, changed, counts):
    files = {"requirements.txt": lock, "more/base.txt": "-c pins.txt\n-r base.txt", "more/pins.txt": "a==1"}
    commit = workspace.commit(files | {"vendor/lib/code.py": ""})
    workspace.write({changed: "3.12"})
    assert (pins.find(copy(workspace, commit)).digest != pins.find(copy(workspace)).digest) == counts


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_lock_saved_on_windows_is_the_same_lock(workspace, encoding):
    commit = workspace.commit({"requirements.txt": "-r more.txt\n", "more.txt": "torch"})
    (workspace.root / "requirements.txt").write_bytes("-r more.txt\r\n".encode(encoding))
    assert pins.find(copy(workspace, commit)).digest == pins.find(copy(workspace)).digest


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"requirements.txt": "torch\npace==3"}, "pace==3"),
        ({"requirements.lock": f"pace==1 --hash=sha256:{'0' * 64}"}, "Hash mismatch for `pace==1`"),
        ({"requirements.txt": "pace==1"}, "it does not install torch"),
        ({"uv.lock": "<<<<<<< HEAD"}, "uv.lock is not valid TOML"),
        ({"poetry.lock": ""}, "it has no lock to install from"),
    ],
)
def test_a_failure_names_the_commit_and_the_cause_and_leaves_nothing(offline, files, cause):
    with pytest.raises(environments.CannotBuild) as failure:
        python_for(offline, files)
    assert f"cannot build the environment of {offline.git('rev-parse', 'HEAD')[:10]}" in str(failure.value)
    assert cause in str(failure.value)
    assert environments.stored() == []


def test_a_lock_may_not_build_in_the_working_tree(offline):
    with pytest.raises(BadInput, match="in the working tree"):
        python_for(offline, {"requirements.txt": f"-e {offline.root.as_uri()}", "setup.py": ""})


def test_a_build_that_was_cut_short_is_done_again(offline):
    python = python_for(offline, {"requirements.txt": "torch\npace==1"})
    (environment,) = environments.stored()
    environment.description_file.unlink()
    next(environment.prefix.rglob("pace.py")).unlink()
    assert python_for(offline, {}) == python
    assert evaluate(python, "import pace").returncode == 0


def test_an_interpreter_that_no_worker_could_run_on_is_refused(offline):
    old = offline.home / "old"
    old.write_text("#!/bin/sh\necho '[[3, 9, 2], 0, 0, []]'")
    old.chmod(0o755)
    run_uv(offline, "venv", "--python", sys.executable, "../empty")
    run_uv(offline, "venv", "--python", sys.executable, "../dated")
    metadata = next(offline.home.glob("dated/lib/*/site-packages")) / "torch-2.5.1.dist-info/METADATA"
    metadata.parent.mkdir()
    metadata.write_text("Name: torch\nVersion: 2.5.1\n")
    causes = {
        offline.home / "dated": "has torch 2.5.1, and stepbench needs 2.6 or later",
        old: "is Python 3.9.2, and stepbench needs 3.11 or later",
        offline.home / "empty": "bin/python has no torch installed",
        offline.home / "absent": "is neither a program nor an environment",
        "true": "is not a Python that works",
    }
    for given, cause in causes.items():
        with pytest.raises(BadInput, match=cause):
            interpreters.locate(str(given))
