import shutil
from pathlib import Path

import pytest

from stepbench.prune import toolkit


@pytest.mark.parametrize(
    ("name", "wanted", "kept"),
    [
        ("libwide.a", "sm_90", {"sm_90", "sm_90a"}),
        ("libwide.a", "sm_89", {"sm_86"}),
        ("libwide.a", "sm_80,compute_80", {"sm_80", "compute_80"}),
        ("libwide.a", "sm_100", {"compute_80"}),
        ("libada.a", "sm_80,compute_80", {"sm_80"}),
        ("libboth.a", "sm_89", {"sm_86", "sm_89"}),
    ],
)
def test_what_is_kept_and_reported(prune, built, device_code, name, wanted, kept):
    original = (built / name).read_bytes()
    code, out, err = prune(built / name, "--architectures", wanted, "--out", "new folder")
    pruned = Path("new folder", name)
    assert (code, err) == (0, "")
    assert device_code(pruned) == kept
    assert (built / name).read_bytes() == original
    assert list(pruned.parent.iterdir()) == [pruned]
    before, after = (line.split() for line in out.splitlines()[1:3])
    assert (before[1], set(before[3].split(","))) == (f"{len(original):,}", device_code(built / name))
    assert (after[1], set(after[3].split(","))) == (f"{pruned.stat().st_size:,}", kept)
    assert pruned.stat().st_size < len(original)


def test_the_list_comes_from_the_environment_and_a_stand_in_is_named(prune, built, monkeypatch):
    monkeypatch.setenv("CUDA_ARCHITECTURES", "sm_89")
    assert "sm_89 is absent: kept sm_86" in prune(built / "libwide.a", "--out", "out")[1]


def test_a_closed_pipe_leaves_no_half_set(prune, built, monkeypatch):
    def closed(*_, **__):
        raise BrokenPipeError

    monkeypatch.setattr("stepbench.commands.prune.print", closed, raising=False)
    prune(built / "libwide.a", built / "libboth.a", "--architectures=sm_89", "--out=out")
    assert {path.name for path in Path("out").iterdir()} == {"libwide.a", "libboth.a"}


def test_curand_loses_more_than_half(prune, toolkit_library, device_code):
    curand = toolkit_library("libcurand_static.a")
    assert prune(curand, "--architectures=sm_90", "--out=out")[0] == 0
    assert device_code("out/libcurand_static.a") == {"sm_90"}
    assert Path("out/libcurand_static.a").stat().st_size < curand.stat().st_size / 2


def test_a_library_without_device_code_passes_through(prune, toolkit_library):
    runtime = toolkit_library("libcudart_static.a")
    code, out, err = prune(runtime, "--out=out")
    assert (code, err, len(out.splitlines())) == (0, "", 1)
    assert Path("out/libcudart_static.a").read_bytes() == runtime.read_bytes()


@pytest.mark.parametrize(
    ("name", "wanted", "cause"),
    [
        ("libada.a", "sm_999", "--architectures: unknown architecture 'sm_999'"),
        ("libada.a", "sm_80,sm_90", "libada.a: pruning would leave no code for sm_90"),
        ("libada.a", "compute_80", "libada.a: pruning would leave no code for compute_80"),
        ("libshared.so", "sm_80", "libshared.so: is a shared library"),
        ("libthin.a", "sm_80", "libthin.a: is a thin archive"),
        ("main.cpp", "sm_80", "main.cpp: is not a static library"),
        ("libabsent.a", "sm_80", "libabsent.a: no such file"),
        ("libwide.a", "sm_80", "would both be written to out/libwide.a"),
    ],
)
def test_a_refusal_is_one_line_and_writes_nothing(prune, built, name, wanted, cause):
    code, _, err = prune(built / "libwide.a", built / name, "--architectures", wanted, "--out=out")
    assert (code, len(err.splitlines())) == (2, 1)
    assert cause in err
    assert not Path("out").exists()


def test_a_library_cut_short_is_not_taken_for_one_without_device_code(prune, built):
    Path("libcut.a").write_bytes((built / "libwide.a").read_bytes()[:9000])
    code, _, err = prune("libcut.a", "--architectures=sm_80", "--out=out")
    assert code == 2
    assert "libcut.a: the archive is cut short" in err


@pytest.mark.parametrize("out", [["--out=."], ["--out=alias"], []])
def test_never_in_place(prune, built, out):
    shutil.copy(built / "libwide.a", ".")
    Path("alias").symlink_to(".")
    code, _, err = prune("libwide.a", "--architectures=sm_80", *out)
    assert code == 2
    assert "never pruned in place" in err
    assert Path("libwide.a").read_bytes() == (built / "libwide.a").read_bytes()


def test_an_nvprune_that_drops_too_much_is_caught(prune, built, monkeypatch):
    real = toolkit.run
    monkeypatch.setattr(
        toolkit,
        "run",
        lambda *words, **rest: real(*(w for w in words if not str(w).endswith("sm_90a")), **rest),
    )
    code, _, err = prune(built / "libwide.a", "--architectures=sm_90", "--out=out")
    assert code == 2
    assert "nvprune dropped sm_90a" in err
    assert not list(Path("out").iterdir())


def test_a_missing_tool_is_named_with_its_package(prune, monkeypatch):
    monkeypatch.setattr(toolkit, "find", lambda tool: None)
    code, _, err = prune("libany.a", "--out=out")
    assert code == 2
    assert "cuda-nvprune" in err
