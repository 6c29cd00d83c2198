import subprocess
from pathlib import Path

import pytest

from stepbench.cli import main
from stepbench.prune import toolkit

# Each object's kernel and the code it is built for.
OBJECTS = {
    "wide": ["sm_80", "sm_86", "sm_87", "sm_90", "sm_90a", "compute_80"],
    "ada": ["sm_80", "sm_89"],
}


def run(*command, cwd):
    subprocess.run([str(word) for word in command], cwd=cwd, check=True)


@pytest.fixture(autouse=True)
def _no_inherited_list(monkeypatch):
    monkeypatch.delenv("CUDA_ARCHITECTURES", raising=False)


@pytest.fixture(scope="session")
def cuda_tools():
    if reason := toolkit.missing("nvcc", "nvprune", "cuobjdump"):
        pytest.skip(reason)


@pytest.fixture(scope="session")
def toolkit_library(cuda_tools):
    """Finds one of NVIDIA's own static libraries."""
    root = Path(toolkit.find("nvcc")).resolve().parent.parent

    def find(name):
        found = [path for folder in ("lib64", "targets/*/lib") for path in root.glob(f"{folder}/{name}")]
        return found[0] if found else pytest.skip(f"the CUDA toolkit has no {name}")

    return find


@pytest.fixture(scope="session")
def built(cuda_tools, tmp_path_factory):
    """A folder of real libraries, and a main.o that calls libwide.a. Tests must not change it."""
    folder = tmp_path_factory.mktemp("built")
    for name, codes in OBJECTS.items():
        source = (
            f"__global__ void k_{name}(float* x) {{ *x += 1; }}\nvoid {name}() {{ k_{name}<<<1, 1>>>(0); }}"
        )
        (folder / f"{name}.cu").write_text(source)
        flags = [f"-gencode=arch=compute_{code.partition('_')[2]},code={code}" for code in codes]
        run(toolkit.find("nvcc"), "-c", f"{name}.cu", *flags, cwd=folder)
        run("ar", "rcs", f"lib{name}.a", f"{name}.o", cwd=folder)
    (folder / "main.cpp").write_text("void wide();\nint main(int count, char**) { if (count > 1) wide(); }")
    run("g++", "-c", "main.cpp", cwd=folder)
    run("g++", "-shared", "-o", "libshared.so", "-x", "c++", "/dev/null", cwd=folder)
    run("ar", "rcs", "libboth.a", "wide.o", "main.o", "ada.o", cwd=folder)
    run("ar", "rcsT", "libthin.a", "wide.o", cwd=folder)
    return folder


@pytest.fixture(scope="session")
def device_code(cuda_tools):
    """What a file holds, read from cuobjdump's listing, which the product does not use."""

    def read(path):
        names = toolkit.run("cuobjdump", "--list-elf", "--list-ptx", path).stdout.split()
        pairs = [name.split(".")[-2:] for name in names if name.endswith((".cubin", ".ptx"))]
        return {code.replace("sm", "compute") if kind == "ptx" else code for code, kind in pairs}

    return read


@pytest.fixture
def prune(capfd, monkeypatch, tmp_path):
    """Runs the command in an empty folder; gives its exit code, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)  # the command line's handlers must not outlive it

    def command(*arguments):
        capfd.readouterr()
        return main(["prune", *map(str, arguments)]), *capfd.readouterr()

    return command
