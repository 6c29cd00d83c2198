"""The head's products in FP8. A CPU emulates them, with the same roundings of their operands."""

import pytest
import torch

from models.micropllm.model import Config, MicroPLLM
from models.micropllm.tuned import Tuned, TunedMicroPLLM, fp8, plain, tuned_trainer
from suites import micropllm
from tests.micropllm.simulated_graphs import simulate_graphs
from tests.micropllm.test_paths import CPU, GPU, context, losses

CONFIG = Config(vocab_size=512, width=128, n_layers=1, n_heads=4, context=256, mlp_width=128)
TOKENS = torch.randint(512, (2, 257), generator=torch.Generator().manual_seed(0))


def restored(x):
    assert x.rows.is_contiguous() and x.columns.is_contiguous()
    assert x.rows.float().equal(x.columns.float().T)
    return x.rows.float() * x.unit


def distance(got, wanted):
    return ((got - wanted).norm() / wanted.norm()).item()


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
def test_values_of_any_size_keep_three_bits(size):
    x = (size * torch.linspace(0.01, -7, 48 * 16)).view(48, 16).bfloat16()
    torch.testing.assert_close(restored(plain.to_fp8(x)), x.float(), rtol=2**-4, atol=1e-4 * size)


def test_zeros_stay_zeros_and_a_nan_is_not_hidden():
    x = torch.zeros(16, 16)
    assert not restored(plain.to_fp8(x)).any()
    x[3, 4] = torch.nan
    assert fp8.product(plain.to_fp8(x), plain.to_fp8(torch.ones(16, 16))).isnan().any()


def test_the_gradient_of_a_token_that_is_one_in_ten_million_is_kept():
    logits, targets = torch.linspace(0, -15, 32).repeat(3, 1), torch.tensor([31, -100, 0])
    exact = logits.clone().requires_grad_()
    wanted = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    wanted.sum().backward()
    got, d = plain.cross_entropy_to_fp8(logits, targets)
    torch.testing.assert_close(got, wanted.detach())
    torch.testing.assert_close(restored(d), exact.grad, rtol=2**-3, atol=0)


def loss_and_gradients(model):
    tokens = TOKENS.to(model.cos.device)
    loss = model(tokens[:, :-1], tokens[:, 1:])
    loss.backward()
    return loss.item(), [parameter.grad.cpu() for parameter in model.parameters()]


@pytest.mark.parametrize(
    ("device", "path"),
    [
        (CPU, "plain"),
        *(pytest.param(GPU, path, marks=pytest.mark.gpu) for path in (None, "portable", "plain")),
    ],
)
def test_loss_and_gradients_are_the_references_to_fp8s_rounding(device, path, monkeypatch):
    lack = fp8.fp8_lack(CONFIG, device, torch.bfloat16)
    if lack:
        pytest.skip(f"needs {lack}")
    monkeypatch.setattr("models.micropllm.tuned.passes.HEAD_CHUNK", 208)  # the last of three is short
    torch.manual_seed(0)
    reference, tuned = MicroPLLM(CONFIG), TunedMicroPLLM(CONFIG, device, torch.bfloat16, fp8=True)
    tuned.load_state_dict(reference.state_dict())
    tuned.path = path or tuned.path
    (loss, gradients), (wanted_loss, wanted) = loss_and_gradients(tuned), loss_and_gradients(reference)
    assert loss == pytest.approx(wanted_loss, rel=1e-3)
    # Rounding one operand to three bits moves a product by 2.7%, and bf16 alone by 0.3%.
    assert all(0.01 < error < 0.08 for error in map(distance, gradients, wanted))


def test_a_captured_step_takes_its_scales_from_each_replays_weights(monkeypatch):
    simulate_graphs(monkeypatch)
    curves = []
    for graphs in (False, True):
        torch.manual_seed(0)
        trainer = Tuned(CONFIG, CPU, torch.bfloat16, fp8=True)
        trainer._graphs = graphs
        curves.append([])
        for _ in range(3):
            curves[-1].append(trainer.step(TOKENS[None, :1]).item())
            trainer.model.lm_head.weight.data *= 4
    assert curves[0] == curves[1] and curves[0][2] > 2 * curves[0][0]


def test_only_tuned_is_in_fp8_and_each_variant_says_so():
    (plainly, theirs), (got, ours) = (
        losses(context(name, precision="fp8")) for name in ("reference", "tuned")
    )
    assert plainly == losses(context("reference", precision="bf16"))[0]
    assert got == pytest.approx(plainly, rel=2e-3) and got != losses(context("tuned", precision="bf16"))[0]
    assert theirs["in FP8"].startswith("nothing") and ours["in FP8"].startswith("the head's")


def test_what_fp8_lacks_is_named(monkeypatch):
    unavailable = micropllm.train.unavailable
    assert "multiples of 16" in unavailable(context("tuned", precision="fp8", vocab_size="50257"))
    assert "no FP8" in unavailable(context("tuned", precision="fp8", kernels="compiled"))
    with pytest.raises(ValueError, match="FP8 products need bf16"):
        tuned_trainer(CONFIG, CPU, torch.float16, fp8=True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 6))
    assert "8.9 or later" in unavailable(context("tuned", GPU, precision="fp8"))
