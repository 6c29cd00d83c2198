"""Compiles every kernel for each card that it claims, with the arguments that a real step gives it.

Nothing is launched, so this needs no GPU and says nothing of a kernel's results or speed.
"""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from models.detector import kernels, synthetic
from models.detector.config import CriterionConfig, DetectorConfig
from models.detector.data.render import render_fused
from models.detector.data.transforms import Colour, Plan
from models.detector.model import Detector
from models.detector.training import EVERY_SPEEDUP, Trainer, TrainingConfig
from models.micropllm.model import Config
from models.micropllm.tuned import Tuned

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.slow

CPU = torch.device("cpu")
# The most shared memory that a block may have, in KiB, by compute capability.
SHARED = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
MODELS = Path(__file__).parents[2] / "models"


def launches_of(work, monkeypatch):
    """Each launch, as the kernel, its arguments and its options. The kernels' outputs are junk."""
    found = []

    def note(kernel, *arguments, grid, warmup, **options):
        found.append((kernel, arguments, options))

    with monkeypatch.context() as patch:
        patch.setattr(triton.JITFunction, "run", note)
        work()
    return found


def kernels_in(folder):
    """The names of the Triton functions in this folder's source that no other one calls."""
    source = "".join(path.read_text() for path in folder.rglob("*.py"))
    defined = re.findall(r"@triton\.jit.*\ndef (\w+)", source)
    return {name for name in defined if not re.search(rf"(?<!def )\b{name}\(", source)}


def compile_for(capability, launches, monkeypatch, cache):
    from triton.backends.compiler import GPUTarget

    class NoDriver:
        # Triton keeps a kernel's target by the device's number.
        get_current_device = get_current_stream = lambda *_: -capability
        get_current_target = lambda _: GPUTarget("cuda", capability, 32)  # noqa: E731

    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr(triton.runtime.driver, "_active", NoDriver())
    compiled = set()
    for kernel, arguments, options in launches:
        if "launch_pdl" in options:  # which was decided for no card
            options = options | {"launch_pdl": capability >= 90}
        compiled.add(kernel.warmup(*arguments, grid=(1,), **options))
    for kernel in compiled:
        assert f".target sm_{capability}" in kernel.asm["ptx"]
        assert kernel.metadata.shared <= SHARED[capability] * 1024, kernel.name
        assert_waits_if_it_starts_early(kernel, capability)
    return compiled


def assert_waits_if_it_starts_early(kernel, capability):
    before, wait, _ = kernel.asm["ptx"].partition("griddepcontrol.wait")
    assert bool(wait) == kernel.metadata.launch_pdl, kernel.name
    if wait:
        assert capability >= 90
        assert not re.search(r"(ld|st|atom|red)\.global", before), kernel.name


def detector_step(precision):
    trainer = Trainer(
        Detector(DetectorConfig()), CriterionConfig(), TrainingConfig(precision=precision), EVERY_SPEEDUP
    )
    trainer.backward(synthetic.batch(1, 128, CPU, torch.Generator().manual_seed(0)))
    trainer.ema.update(trainer.model)
    render_fused([torch.zeros(3, 64, 64, dtype=torch.uint8)], [Plan(0, 0, 64, 64, False, Colour())], 512)


@pytest.fixture(scope="module")
def detector_launches():
    """By precision, the first launch of each kernel. Later ones differ in their numbers of channels."""
    found = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_triton_lacks", lambda device: None)
        for precision in ("fp16", "bf16"):
            launches = launches_of(lambda precision=precision: detector_step(precision), patch)
            found[precision] = list({launch[0].fn: launch for launch in reversed(launches)}.values())
    return found


@pytest.mark.parametrize("capability", SHARED)
def test_the_detectors_kernels_compile_for_every_card(capability, detector_launches, monkeypatch, tmp_path):
    launches = detector_launches["fp16" if capability < 80 else "bf16"]
    compiled = compile_for(capability, launches, monkeypatch, tmp_path)
    assert {kernel.name for kernel in compiled} == kernels_in(MODELS / "detector")


def with_every_tile(self, *arguments, **options):
    for choice in self.configs:
        self.fn.run(*arguments, **options, **choice.all_kwargs())


@pytest.mark.parametrize("capability", SHARED)
def test_micropllms_portable_kernels_compile_for_every_card(capability, monkeypatch, tmp_path):
    from models.micropllm.tuned import portable

    dtype = torch.float16 if capability < 80 else torch.bfloat16
    trainer = Tuned(Config(n_layers=1, context=16), CPU, dtype, path="portable")
    monkeypatch.setattr(torch, "addmm", lambda *_, **__: None)  # only a GPU's gives fp32
    monkeypatch.setattr(triton.runtime.Autotuner, "run", with_every_tile)
    launches = launches_of(lambda: trainer.step(torch.zeros(1, 1, 17, dtype=torch.long)), monkeypatch)
    wanted = kernels_in(MODELS / "micropllm/tuned/portable")
    if capability >= 89:
        logits, targets = torch.zeros(16, 32_000, dtype=dtype), torch.zeros(16, dtype=torch.long)
        launches += launches_of(lambda: portable.to_fp8(logits), monkeypatch)
        launches += launches_of(lambda: portable.cross_entropy_to_fp8(logits, targets), monkeypatch)
    else:
        wanted -= {"_round_to_fp8", "_row_losses", "_gradient_in_fp8"}
    distinct = {
        (launch[0].fn, launch[2].get("TILE"), launch[2].get("num_warps")): launch for launch in launches
    }
    compiled = compile_for(capability, distinct.values(), monkeypatch, tmp_path)

    assert {kernel.name for kernel in compiled} == wanted
    for kernel in compiled:
        assert not re.search("wgmma|cp.async.bulk", kernel.asm["ptx"])
        assert kernel.metadata.shared <= 64 * 1024


def assert_barriers_share_no_memory(kernel):
    """One that is never used is put inside a buffer, which gives NaNs when processes share the card."""
    ptx = kernel.asm["ptx"]
    registers = re.findall(r"mbarrier\.init\S* \[(%r\d+)\]", ptx)
    places = [int(re.search(rf"add\.s32\s+{register}, %r\d+, (\d+);", ptx)[1]) for register in registers]
    assert places and len(set(places)) == len(places)
    assert min(places) > kernel.metadata.shared - 1024  # the buffers come first


def test_micropllms_kernels_compile_for_hopper(monkeypatch, tmp_path):
    trainer = Tuned(Config(n_layers=1, context=256), CPU, torch.bfloat16)
    trainer.model.uses_kernels = True
    monkeypatch.setattr("models.micropllm.tuned.model.precompile", lambda *_: None)
    monkeypatch.setattr(trainer.model.ops, "add_product", lambda *_, **__: None)  # cuBLAS's
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(multi_processor_count=132)
    )
    launches = launches_of(lambda: trainer.step(torch.zeros(1, 1, 257, dtype=torch.long)), monkeypatch)
    compiled = compile_for(90, launches, monkeypatch, tmp_path)

    assert {kernel.name for kernel in compiled} > kernels_in(MODELS / "micropllm/tuned/kernels")
    in_gluon = [kernel for kernel in compiled if kernel.name not in kernels_in(MODELS / "micropllm")]
    assert len(in_gluon) >= 8
    for kernel in in_gluon:
        assert "wgmma.mma_async" in kernel.asm["ptx"]
        assert_barriers_share_no_memory(kernel)
    for kernel in compiled:
        if kernel.name in ("_cross_entropy", "_update"):
            assert "ld.global.v4" in kernel.asm["ptx"]  # 16 bytes at a time, as both are bound by memory
