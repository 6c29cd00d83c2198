"""Which path the tuned step takes on which card. No card is touched: torch is made to answer as one would."""

import functools
from dataclasses import replace

import pytest
import torch

import stepbench
from models.micropllm.model import Config
from models.micropllm.tuned import Tuned, model, paths, plain, tuned_trainer
from stepbench.core import options
from suites import detector, micropllm
from suites._parts.devices import dtype_of, precision
from suites._parts.micropllm import training

triton = pytest.importorskip("triton")

CPU, GPU = torch.device("cpu"), torch.device("cuda")
T4, A100, H100, RTX_5090 = (7, 5), (8, 0), (9, 0), (12, 0)


def context(variant, device=CPU, size="smoke", **given):
    chosen = options.resolve(micropllm.Options, size, {"vocab_size": "256", **given})
    return stepbench.Context(device=device, options=chosen, variant=variant)


@pytest.fixture(autouse=True)
def traced_but_not_built(monkeypatch):
    compile = functools.partial(torch.compile, backend="aot_eager")
    monkeypatch.setattr(torch, "compile", lambda module, mode, **more: compile(module, **more))
    torch.compiler.reset()


@pytest.fixture
def card(monkeypatch):
    """Sets the capability, and has the trainers that are asked for on the GPU built on the CPU."""

    def on_the_cpu(kind):
        return lambda config, device, *more, **keywords: kind(config, CPU, *more, **keywords)

    monkeypatch.setenv("CC", "sh")
    monkeypatch.setattr(paths, "Compiled", on_the_cpu(paths.Compiled))
    monkeypatch.setattr(paths, "Tuned", on_the_cpu(Tuned))
    return lambda capability: monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


@pytest.mark.parametrize(
    ("capability", "wanted"), [(T4, torch.float16), (A100, torch.bfloat16), (RTX_5090, torch.bfloat16)]
)
def test_another_card_takes_the_portable_kernels_in_a_precision_that_it_has(card, capability, wanted):
    card(capability)
    ctx = context("tuned", GPU)
    assert micropllm.train.unavailable(ctx) is None
    tuned = training.trainer(ctx)
    assert tuned.remarks()["runs on"] == "the portable kernels, as the Hopper kernels need a Hopper GPU"
    assert (tuned.dtype, tuned.scaler.is_enabled()) == (wanted, wanted == torch.float16)
    detecting = replace(ctx, options=options.resolve(detector.train.options, "smoke", {}))
    assert dtype_of(precision(detecting)) == wanted


def test_a_hopper_card_takes_the_kernels_unless_triton_is_another_release(card, monkeypatch):
    card(H100)
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    assert isinstance(training.trainer(context("tuned", GPU, "small", context="256")), Tuned)
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    trainer = training.trainer(context("tuned", GPU, "small", context="256"))
    lack = "Triton 3.6, or kernels=hopper to try them under this one"
    assert trainer.remarks()["runs on"] == f"the portable kernels, as the Hopper kernels need {lack}"


def test_the_hopper_kernels_can_be_asked_for_under_another_triton(card, monkeypatch):
    card(H100)
    monkeypatch.setattr(triton, "__version__", "3.9.0")
    asked = context("tuned", GPU, "small", context="256", kernels="hopper")
    assert micropllm.train.unavailable(asked) is None
    assert training.trainer(asked).model.path == "hopper"
    assert "context of 256" in micropllm.train.unavailable(context("tuned", GPU, "small", kernels="hopper"))


def test_bf16_on_a_t4_skips_stock_and_leaves_tuned_the_plain_path(card):
    card(T4)
    assert "only emulates bf16" in micropllm.train.unavailable(context("stock", GPU, precision="bf16"))
    runs_on = training.trainer(context("tuned", GPU, precision="bf16")).remarks()["runs on"]
    assert runs_on.startswith("plain PyTorch, as the Hopper kernels need") and "only emulates bf16" in runs_on


def test_a_path_that_is_asked_for_is_never_replaced(monkeypatch):
    assert "need a Hopper GPU" in micropllm.train.unavailable(context("tuned", kernels="hopper"))
    assert micropllm.train.unavailable(context("reference", kernels="hopper")) is None
    with pytest.raises(ValueError, match="kernels=hopper: the Hopper kernels need a Hopper GPU"):
        tuned_trainer(Config(), CPU, torch.float32, kernels="hopper")
    monkeypatch.setattr(model, "kernels_lack", lambda *_, **__: None)
    assert training.trainer(context("tuned", kernels="plain")).model.ops is plain


def losses(ctx, steps=4):
    step = micropllm.train(ctx)
    return [step.run().item() for _ in range(steps)], step.metrics()


@pytest.mark.parametrize(("kernels", "runs_on"), [("compiled", "torch.compile"), ("plain", "plain PyTorch")])
def test_each_path_gives_the_references_losses(kernels, runs_on):
    got, remarks = losses(context("tuned", kernels=kernels))
    assert got == pytest.approx(losses(context("reference"))[0], rel=1e-6)
    assert remarks == {"runs on": runs_on}


def test_kernels_that_do_not_compile_give_way_to_the_next_path(monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget

    class NoDriver:
        get_current_device = get_current_stream = lambda *_: -3
        get_current_target = lambda _: GPUTarget("cuda", 90, 32)  # noqa: E731

    def broken(*_):
        raise RuntimeError("PassManager::run failed")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", NoDriver())
    monkeypatch.setattr("triton.compiler.ASTSource.make_ir", broken)
    monkeypatch.setattr(model, "precompile", lambda *_: None)
    for module in (model, paths):
        monkeypatch.setattr(module, "kernels_lack", lambda *_, **__: None)
    got, remarks = losses(context("tuned"))
    assert got == pytest.approx(losses(context("reference"))[0], rel=1e-6)
    assert remarks["runs on"].endswith("did not compile (RuntimeError: PassManager::run failed)")
    with pytest.raises(RuntimeError, match="PassManager"):
        losses(context("tuned", kernels="hopper"))


def test_another_error_in_the_first_step_is_not_hidden(monkeypatch):
    errors = [ZeroDivisionError()]

    def once(stack):
        if errors:
            raise errors.pop()

    monkeypatch.setattr(plain, "cast_weights", once)
    with pytest.raises(ZeroDivisionError):
        losses(context("tuned"))


@pytest.mark.parametrize("variant", ["reference", "stock", "tuned"])
def test_fp16_trains_as_fp32_does_and_skips_a_step_that_overflows(variant):
    batch = torch.randint(256, (2, 4, 17), generator=torch.Generator().manual_seed(0))
    exact, half = training.trainer(context("reference")), training.trainer(context(variant, precision="fp16"))
    start = exact.model.lm_head.weight.detach().clone()
    half.scaler.load_state_dict(half.scaler.state_dict() | {"scale": 2.0**30, "backoff_factor": 2.0**-16})
    half.step(batch)
    assert half.model.lm_head.weight.equal(start)
    for _ in range(4):
        assert half.step(batch).item() == pytest.approx(exact.step(batch).item(), rel=2e-4)
    got, wanted = (trainer.model.lm_head.weight - start for trainer in (half, exact))
    assert (got - wanted).norm() < 0.02 * wanted.norm()
    assert half.remarks()["steps skipped by the scaler"] == "1 of 5"


def test_a_run_that_mostly_overflows_gives_no_time(monkeypatch):
    monkeypatch.setattr(torch.amp, "GradScaler", functools.partial(torch.amp.GradScaler, init_scale=2.0**60))
    with pytest.raises(stepbench.StepError, match="overflowed in 4 of 4 steps"):
        losses(context("reference", precision="fp16"))


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["portable", "compiled", "plain"])
@pytest.mark.parametrize("half", ["auto", "fp16"])
def test_each_path_on_this_card(kernels, half, monkeypatch):
    monkeypatch.undo()  # the real compiler
    given = {"size": "small", "precision": half}
    got, _ = losses(context("tuned", GPU, kernels=kernels, **given), 8)
    assert got == pytest.approx(losses(context("reference", GPU, **given), 8)[0], rel=1e-3)


def test_beside_a_rank_on_the_plain_path_a_rank_updates_to_the_same_bits():
    config = Config(vocab_size=64, width=16, n_layers=1, n_heads=2, context=8, mlp_width=16)

    def updated(path, others_on_plain):
        torch.manual_seed(0)
        trainer = Tuned(config, CPU, torch.float32, path=path)
        trainer.join(lambda counts, last: counts.add_(others_on_plain), share=0.5)
        trainer.model.flat_grad.normal_()
        trainer.update()
        return trainer.model.weights.flat

    assert updated("portable", others_on_plain=1).equal(updated("plain", others_on_plain=0))


def test_ranks_that_all_have_the_updates_kernel_keep_it():
    trainer = Tuned(Config(n_layers=1, vocab_size=64), CPU, torch.float32, path="portable")
    trainer.join(lambda counts, last: None, share=0.5)
    assert not trainer.optimizer.avoids_kernel


def test_the_gradients_norm_does_not_depend_on_the_order_of_its_rows():
    """A card's number of multiprocessors decides the order of a long sum."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(4096, 1024, generator=generator) * torch.rand(4096, 1, generator=generator)
    orders = (torch.randperm(len(rows), generator=generator) for _ in range(20))
    norms = {plain.gradient_norm(rows[order].flatten()).item() for order in orders}
    assert len(norms) == 1 and norms.pop() == pytest.approx(rows.double().norm().item(), rel=1e-7)
