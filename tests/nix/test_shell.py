"""The Nix expressions, built for real with the host toolchain: on a lock of one wheel, in a private store."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from stepbench.core.project import Project
from stepbench.source import environments, interpreters
from tools import lock

pytestmark = pytest.mark.slow

WHEEL = "cuda_toolkit-12.4.0-py2.py3-none-any.whl"
CONFIG = "substituters =\nsandbox = false\nbuild-users-group =\nexperimental-features = nix-command flakes"


class Checkout:
    def __init__(self, folder):
        self.path = folder / "a checkout"
        for name in ("nix", "stepbench"):
            shutil.copytree(lock.ROOT / name, self.path / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("shell.nix", "pyproject.toml"):
            shutil.copy(lock.ROOT / name, self.path)
        with zipfile.ZipFile(folder / WHEEL, "w") as wheel:
            wheel.writestr("locked.py", "WORD = 'from the lock'")
            info = "cuda_toolkit-12.4.0.dist-info"
            wheel.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: cuda-toolkit\nVersion: 12.4.0\n")
            wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{info}/RECORD", "")
        self.pin(hashlib.sha256((folder / WHEEL).read_bytes()).hexdigest())
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(folder),
            "NIX_CONFIG": CONFIG,
            "NIX_STORE_DIR": str(folder / "store"),
            "NIX_STATE_DIR": str(folder / "state"),
            "NIX_LOG_DIR": str(folder / "log"),
            "NIX_BUILD_SHELL": shutil.which("bash"),
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": str(folder),
            "STEPBENCH_TOOLCHAIN": "host",
        }

    def pin(self, sha256):
        wheel = lock.Wheel("cuda-toolkit", "12.4.0", WHEEL, sha256)
        (self.path / "requirements.lock").write_text(lock.HEADER + lock.line(wheel, lock.PYTHONS))

    def shell(self, command, *flags, **variables):
        words = ["nix-shell", *flags, "--run", command]
        return subprocess.run(words, cwd=self.path, env=self.env | variables, capture_output=True, text=True)


@pytest.fixture
def checkout(tmp_path):
    if not shutil.which("nix-shell") or not any(Path(f"/usr/bin/python{v}").exists() for v in lock.PYTHONS):
        pytest.skip("needs nix-shell, and a Python in /usr/bin that fits the lock")
    return Checkout(tmp_path)


def test_the_shell_has_the_locked_wheels_and_the_checkouts_code(checkout):
    report = (
        "import importlib.metadata as m, locked, stepbench;"
        "print(locked.WORD, stepbench.__file__, *m.entry_points(group='pytest11').names, sep='|')"
    )
    result = checkout.shell(f'cd /; python -c "{report}"; echo $STEPBENCH_ENVIRONMENT $TORCH_CUDA_ARCH_LIST')
    assert result.stdout.splitlines() == [
        f"from the lock|{checkout.path}/stepbench/__init__.py|stepbench",
        "nix-host 7.0;7.5;8.0;8.6;9.0+PTX",
    ], result.stderr

    # The rest shares the build. Neither an edit nor another list rebuilds anything.
    with (checkout.path / "stepbench" / "__init__.py").open("a") as file:
        file.write("__version__ = 'edited'\n")
    result = checkout.shell("stepbench --version; echo $CUDAARCHS", CUDA_ARCHITECTURES="sm_80,compute_80")
    assert (result.stdout, result.stderr) == ("stepbench edited\n80-real;80-virtual\n", "")
    result = checkout.shell(
        "echo $CUDAARCHS", "--argstr", "CUDA_ARCHITECTURES", "sm_90", CUDA_ARCHITECTURES="sm_80"
    )
    assert result.stdout == "90-real\n"
    result = checkout.shell("echo $TORCHINDUCTOR_CACHE_DIR")
    assert result.stdout == f"{checkout.env['HOME']}/.cache/stepbench/inductor\n"
    result = checkout.shell("echo entered", CUDA_ARCHITECTURES="sm_90'$(exit)")
    assert (result.returncode, result.stdout) == (2, "")
    assert 'unknown architecture "sm_90\'$(exit)"' in result.stderr

    checkout.pin("0" * 64)
    result = checkout.shell("echo entered")
    assert result.returncode and not result.stdout
    assert "cuda-toolkit==12.4.0" in result.stderr and "DO NOT MATCH THE HASHES" in result.stderr


def test_install_builds_a_commits_lock_with_its_own_expressions(checkout, tmp_path, monkeypatch):
    def python_for(copy, sha256):
        wheel = lock.Wheel("torch", "2.11", file.name, sha256)
        shutil.copytree(checkout.path, tmp_path / copy)
        (tmp_path / copy / "requirements.lock").write_text(lock.HEADER + lock.line(wheel, lock.PYTHONS))
        return environments.python_for(Project(tmp_path / copy), copy)

    file = tmp_path / "torch-2.11-py3-none-any.whl"
    with zipfile.ZipFile(file, "w") as wheel:
        wheel.writestr("torch-2.11.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 2.11\n")
        wheel.writestr("torch-2.11.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr("torch-2.11.dist-info/RECORD", "")
    sha256 = hashlib.sha256(file.read_bytes()).hexdigest()
    shell = {"STEPBENCH_ENVIRONMENT": "nix-host", "XDG_CACHE_HOME": str(tmp_path / "cache")}
    for name, value in (checkout.env | shell).items():
        monkeypatch.setenv(name, value)
    python = python_for("first", sha256)
    assert Path(python).parent.resolve().is_relative_to(tmp_path / "store")
    assert interpreters.inspect(python).packages["torch"] == "2.11"
    assert python_for("second", sha256) == python
    with pytest.raises(environments.CannotBuild, match=r"(?s)environment of third from .*Nix.*torch==2\.11"):
        python_for("third", "0" * 64)


def test_a_host_python_that_does_not_fit_is_named(checkout, tmp_path):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\necho 3.9\n")
    python.chmod(0o755)
    result = checkout.shell("true", STEPBENCH_PYTHON=str(python))
    assert result.returncode
    assert f"the host's {python} is Python 3.9" in result.stderr


def test_an_unknown_toolchain_is_named(checkout):
    assert "'conda'; expected nixpkgs or host" in checkout.shell("true", STEPBENCH_TOOLCHAIN="conda").stderr


@pytest.mark.parametrize("python", lock.PYTHONS)
def test_nix_reads_the_lock_as_pip_does(checkout, python):
    expression = f'(import ./nix/lock.nix ./requirements.lock).wheelsFor "{python}"'
    command = ["nix-instantiate", "--eval", "--strict", "--json", "--expr", expression]
    wheels = json.loads(subprocess.check_output(command, cwd=lock.ROOT, env=checkout.env))
    assert sorted((wheel["name"], wheel["version"]) for wheel in wheels) == sorted(
        lock.current_pins(python).items()
    )


def test_the_driver_is_linked_without_the_systems_other_libraries(tmp_path):
    driver = {"libcuda.so.1", "libnvidia-ml.so.1", "libnvidia-ptxjitcompiler.so.1"}
    system = tmp_path / "system lib"
    system.mkdir()
    for name in [*driver, "libc.so.6", "libcudart.so.12"]:
        (system / name).touch()
    script = (
        'set -eu; source "$1"; use_nvidia_driver /absent "$2"; echo "$LD_LIBRARY_PATH|$TRITON_LIBCUDA_PATH"'
    )
    command = ["bash", "-c", script, "bash", lock.ROOT / "nix" / "driver.sh", system]
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}
    first, again = (subprocess.check_output(command, env=env, text=True) for _ in range(2))
    searched, for_triton = first.strip().split("|")
    assert (again, searched) == (first, for_triton)
    assert {path.resolve() for path in Path(searched).iterdir()} == {system / name for name in driver}


def test_inductor_finds_its_cache_again_in_a_shell_with_a_new_tmpdir(tmp_path):
    folders = "from torch._inductor.runtime.cache_dir_utils import *; print(cache_dir(), default_cache_dir())"
    script = 'set -eu; source "$1"; keep_inductor_cache; "$2" -c "$3"'
    command = ["bash", "-c", script, "bash", lock.ROOT / "nix/inductor.sh", sys.executable, folders]
    temporary = tmp_path / "nix-shell-1-0"
    temporary.mkdir()
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "TMPDIR": str(temporary)}
    kernels, headers = subprocess.check_output(command, env=env, text=True).split()
    assert Path(kernels) == Path(headers).resolve() == tmp_path / ".cache/stepbench/inductor"


def test_a_failure_of_the_default_toolchain_points_to_the_hosts(checkout):
    result = checkout.shell("true", "--arg", "nixpkgs", "./absent", STEPBENCH_TOOLCHAIN="")
    assert result.returncode
    assert "STEPBENCH_TOOLCHAIN=host" in result.stderr
