import shutil
import subprocess
from pathlib import Path

import pytest

import stepbench
from stepbench.prune import toolkit
from stepbench.prune.linker import LinkCommand
from suites import cuda

HOPPER = {"sm_90", "sm_90a"}


@pytest.fixture
def link(prune, built, toolkit_library):
    """Links build/app for sm_90, with the given way of naming lib/libwide.a."""
    runtime = toolkit_library("libcudart_static.a").parent
    for folder in ("lib", "build"):
        Path(folder).mkdir()
    shutil.copy(built / "libwide.a", "lib")

    def command(*words, driver="g++"):
        rest = [f"-L{runtime}", "-lcudart_static", "-ldl", "-lrt", "-lpthread", "-lm", "-o", "build/app"]
        return prune("--link", "--architectures=sm_90", "--", driver, built / "main.o", *words, *rest)

    return command


@pytest.mark.parametrize(
    "words",
    [
        "-L lib -lwide",
        "-l wide -Llib",
        "-Wl,-L,lib -l:libwide.a",
        "./lib/libwide.a",
        "-Wl,--whole-archive,lib/libwide.a,--no-whole-archive",
        "@by-name",
        "@by-path",
    ],
)
def test_the_program_is_linked_against_a_pruned_copy(link, built, device_code, words):
    Path("by-name").write_text("-L 'lib'\n-lwide\n")
    Path("by-path").write_text("lib/libwide.a\n")
    code, _, err = link(*words.split())
    assert (code, err) == (0, "")
    assert device_code("build/app") == HOPPER
    assert [path.name for path in Path("build/pruned").rglob("*.a")] == ["libwide.a"]
    assert Path("lib/libwide.a").read_bytes() == (built / "libwide.a").read_bytes()
    assert subprocess.run(["build/app"]).returncode == 0


def test_the_compilers_own_folders_are_searched(link, device_code, monkeypatch):
    monkeypatch.setenv("LIBRARY_PATH", str(Path("lib").absolute()))
    assert link("-lwide")[0] == 0
    assert device_code("build/app") == HOPPER


def test_nvccs_own_folders_are_searched(toolkit_library):
    found = LinkCommand([toolkit.find("nvcc"), "main.o", "-lcudart_static"]).searched()
    assert found[0].samefile(toolkit_library("libcudart_static.a"))


def test_a_copy_is_reused_until_its_library_changes(link, built):
    assert "before" in link("-Llib", "-lwide")[1]
    assert link("-Llib", "-lwide") == (0, "", "")
    shutil.copy(built / "libboth.a", "lib/libwide.a")
    assert "sm_89" in link("-Llib", "-lwide")[1]


def test_a_failed_link_is_an_error_with_the_linkers_own_words(link):
    code, _, err = link("-lnowhere")
    assert code == 2
    assert "-lnowhere" in err
    assert "g++ failed" in err


@pytest.mark.parametrize(
    ("words", "found"),
    [
        ("-La -Lb -lx", ["a/libx.so"]),
        ("-Lb -La -lx", ["b/libx.a"]),
        ("-Wl,-Lb -La -lx", ["a/libx.so"]),
        ("-La -lx -static", ["a/libx.a"]),
        ("-La -Wl,-Bstatic -lx -Xlinker -Bdynamic -lx", ["a/libx.a", "a/libx.so"]),
        ("-La -Wl,--push-state,-Bstatic -lx -Wl,--pop-state -lx", ["a/libx.a", "a/libx.so"]),
        ("--library-path=b --library=x", ["b/libx.a"]),
    ],
)
def test_libraries_are_found_in_the_linkers_order(tmp_path, monkeypatch, words, found):
    monkeypatch.chdir(tmp_path)
    for path in map(Path, ["a/libx.so", "a/libx.a", "b/libx.a"]):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert LinkCommand(["g++", *words.split()]).searched() == [Path(name) for name in found]


def sample_size(variant):
    options = cuda.Options(architectures="sm_90")
    return cuda.binary_size(stepbench.Context(device=None, options=options, variant=variant)).value


def test_the_benchmarks_sample_shrinks(cuda_tools):
    assert 0 < sample_size("pruned") < sample_size("unpruned") - 100_000


def test_the_benchmark_is_skipped_where_nvcc_builds_nothing(cuda_tools, monkeypatch):
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-ccbin=/bin/false")
    with pytest.raises(stepbench.Skip, match="nvcc does not work here"):
        sample_size("pruned")
