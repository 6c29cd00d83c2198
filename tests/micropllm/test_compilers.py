import importlib.util

import pytest
import torch

from models.micropllm.model import Config
from models.micropllm.tuned.model import kernels_lack, portable_lack
from models.runtime.compilers import TRITON_RELEASE, compile_lacks, is_known_triton_release, triton_lacks
from stepbench import Context
from stepbench.core import options
from suites import detector, micropllm

pytest.importorskip("triton")

CPU, GPU = torch.device("cpu"), torch.device("cuda")


@pytest.fixture(autouse=True)
def hopper_and_a_compiler(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    monkeypatch.setenv("CC", "sh")
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def reasons():
    """Why each benchmark that can use Triton would be skipped on a GPU."""
    found = {}
    for name, benchmark, variant in [
        ("stock", micropllm.train, "stock"),
        ("tuned", micropllm.train, "tuned"),
        ("detector", detector.train, "tuned"),
        ("criterion", detector.criterion, "tuned"),
    ]:
        chosen = options.resolve(benchmark.options, "smoke", {})
        found[name] = benchmark.unavailable(Context(device=GPU, options=chosen, variant=variant))
    return found


def test_with_everything_there_nothing_is_skipped():
    assert set(reasons().values()) == {None}
    assert portable_lack(GPU, torch.bfloat16) is None
    assert kernels_lack(Config(), GPU, torch.bfloat16, any_triton=True) is None
    untried = f"Triton {TRITON_RELEASE}, or kernels=hopper to try them under this one"
    assert kernels_lack(Config(), GPU, torch.bfloat16) == (None if is_known_triton_release() else untried)


def test_a_compiler_that_is_named_but_absent_is_the_reason_everywhere(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    for reason in (*reasons().values(), kernels_lack(Config(), GPU, torch.bfloat16)):
        assert "a C compiler, and no-such-compiler was not found" in reason


def test_without_triton_only_micropllms_tuned_step_goes_on(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    found = reasons()
    assert found.pop("tuned") is None
    for reason in (*found.values(), kernels_lack(Config(), GPU, torch.bfloat16)):
        assert "pip install triton" in reason


def test_a_card_before_volta_runs_no_triton(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    assert "compute capability 7.0" in compile_lacks(GPU)


def test_a_cpu_runs_triton_only_in_the_interpreter(monkeypatch):
    assert triton_lacks(CPU) == "a CUDA device"
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert triton_lacks(CPU) is None
