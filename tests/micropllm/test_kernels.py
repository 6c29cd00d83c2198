"""Each Triton kernel against its namesake in plain PyTorch, which is given fp32 copies of the inputs.

On a GPU the kernels run in bf16. Without one they run in fp32 under Triton's interpreter, which has to be
switched on before Triton is imported, so `test_under_the_interpreter` runs this file in a fresh process.
"""

import copy
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from models.micropllm.model import Config
from models.micropllm.tuned import TunedMicroPLLM, plain
from models.micropllm.tuned.model import kernels_lack

tl = pytest.importorskip("triton.language")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, LOW = (torch.device("cpu"), torch.float32) if INTERPRETED else (torch.device("cuda"), torch.bfloat16)
CONFIG = Config(vocab_size=1001, width=384, n_layers=2, n_heads=4, context=256, mlp_width=128)
TOKENS = 256 if INTERPRETED else 1024
kernel_test = (lambda test: test) if INTERPRETED else pytest.mark.gpu


@pytest.mark.skipif(INTERPRETED, reason="already there")
def test_under_the_interpreter(request):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    environment = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    environment["TRITON_INTERPRET"] = "1"
    done = subprocess.run(command, env=environment, cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert " passed, 2 skipped" in done.stdout


@pytest.fixture
def kernels(monkeypatch):
    if not INTERPRETED and (lack := kernels_lack(CONFIG, DEVICE, LOW)):
        pytest.skip(f"needs {lack}")
    from models.micropllm.tuned import kernels

    if INTERPRETED:
        complete_the_interpreter(kernels, monkeypatch)
    torch.manual_seed(0)
    return kernels


def complete_the_interpreter(kernels, monkeypatch):
    """It has no libdevice, and with a recent NumPy cannot use a scalar as a loop's bound."""
    from triton.runtime import interpreter

    exact = SimpleNamespace(
        fast_sinf=lambda x: tl.sin(x), fast_cosf=lambda x: tl.cos(x), fast_dividef=lambda a, b: a / b
    )
    monkeypatch.setattr(kernels.common, "libdevice", exact)
    monkeypatch.setattr(kernels.products, "libdevice", exact)
    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)


def random(*shape, scale=1.0, dtype=LOW):
    return (torch.randn(shape, device=DEVICE) * scale).to(dtype)


def assert_close(got, wanted):
    """Row by row, so that one wrong tile shows. Rounding to bf16 alone gives 2e-3."""
    tolerance = 1e-2 if got.dtype == torch.bfloat16 else 1e-4
    assert got.shape == wanted.shape
    error, size = (got.float() - wanted).norm(dim=-1), wanted.norm(dim=-1)
    assert (error / (size + 0.01 * size.mean())).max() < tolerance


def two_models():
    first = TunedMicroPLLM(CONFIG, DEVICE, LOW)
    first.weights.flat.normal_()
    first.flat_grad.normal_()
    return first.weights, copy.deepcopy(first.weights)


@kernel_test
def test_normalise_both_ways(kernels):
    stream = random(37, 384, scale=3, dtype=torch.float32)
    normed, factor = kernels.normalise(stream, LOW)
    for got, wanted in zip((normed, factor), plain.normalise(stream, torch.float32), strict=True):
        assert_close(got, wanted)
    d, wanted = random(37, 384), stream.clone()
    plain.normalise_backward(d, normed, factor, wanted)
    assert_close(kernels.normalise_backward(d, normed, factor, stream), wanted)
    assert_close(stream, wanted)


@kernel_test
def test_gelu_both_ways(kernels):
    x, weight = random(TOKENS, 384), random(256, 384, scale=0.15)
    out, slope = kernels.gelu_layer(x, weight)
    for got, wanted in zip((out, slope), plain.gelu_layer(x.float(), weight.float()), strict=True):
        assert_close(got, wanted)
    wanted = plain.gelu_backward(x.float(), weight.T.float(), slope.float())
    assert_close(kernels.gelu_backward(x, weight.T.contiguous(), slope), wanted)


@pytest.mark.gpu
def test_add_product(kernels):
    total, a, b = random(TOKENS, 384, dtype=torch.float32), random(TOKENS, 128), random(384, 128).T
    wanted = total.clone()
    plain.add_product(wanted, a.float(), b.float())
    kernels.add_product(total, a, b)
    assert_close(total, wanted)


@kernel_test
def test_project_qkv(kernels):
    time = 128 if INTERPRETED else 2048
    x, weight = random(2 * time, 384), random(3 * 384, 384, scale=0.05)
    wanted = plain.project_qkv(x.float(), weight.float(), CONFIG, time)
    assert_close(kernels.project_qkv(x, weight, CONFIG, time), wanted)


@kernel_test
@pytest.mark.parametrize("head_size", [96] if INTERPRETED else [32, 48, 64, 80, 96, 128])
def test_attention_both_ways(kernels, head_size):
    config, time = Config(width=2 * head_size, n_heads=2), 256 if INTERPRETED else 2048
    qkv, d = random(2 * time, 3 * config.width), random(2 * time, config.width)
    mixed, saved = kernels.attend(qkv, config, time)
    wanted, plain_saved = plain.attend(qkv.float(), config, time)
    assert_close(mixed, wanted)
    got = kernels.attend_backward(d, saved, config, time)
    wanted = plain.attend_backward(d.float(), plain_saved, config, time)
    assert_close(got, wanted)
    for got_part, wanted_part in zip(got.chunk(3, 1), wanted.chunk(3, 1), strict=True):
        assert_close(got_part.reshape(-1, 16 * config.width), wanted_part.reshape(-1, 16 * config.width))


@kernel_test
@pytest.mark.parametrize("vocab_size", [1001, 32_000, 50_304])
def test_cross_entropy(kernels, vocab_size):
    logits = random(4, vocab_size, scale=5) + 100
    targets = torch.tensor([0, 7, vocab_size // 2, vocab_size - 1], device=DEVICE)
    wanted = logits.to(torch.float32, copy=True)
    assert_close(kernels.cross_entropy(logits, targets), plain.cross_entropy(wanted, targets))
    assert_close(logits, wanted)


@kernel_test
def test_cast_weights(kernels):
    ours, theirs = two_models()
    for got, wanted in zip(ours.stacks[:2], theirs.stacks, strict=False):
        got.cast.fill_(torch.nan)
        kernels.cast_weights(got)
        plain.cast_weights(wanted)
        assert torch.equal(got.cast, wanted.cast)


@kernel_test
def test_gradients_of_weights_and_gains(kernels):
    ours, theirs = two_models()
    for pick in (lambda block: block.qkv, lambda block: block.mlp[0], lambda block: block.mlp[-1]):
        d_out, x = (random(TOKENS, size) for size in pick(ours.blocks[1]).weight.shape)
        kernels.weight_gradient(pick(ours.blocks[1]), d_out, x)
        plain.weight_gradient(pick(theirs.blocks[1]), d_out.float(), x.float())
    d_head, scale = random(1001, 384, dtype=torch.float32), torch.tensor(0.3, device=DEVICE)
    kernels.add_gradient(ours.head, d_head, scale)
    plain.add_gradient(theirs.head, d_head, scale)
    assert_close(ours.flat_grad.view(-1, 128), theirs.flat_grad.view(-1, 128))


@kernel_test
def test_clip_and_update_against_torch_optim(kernels):
    weights = random(3001, scale=0.01, dtype=torch.float32)
    wanted = torch.nn.Parameter(weights.clone())
    optimizer = torch.optim.AdamW([wanted], 1e-4)
    state = torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(())
    for scale in (1, 1e-3, 0.1, 1e-8):  # clipped and not
        grad = random(3001, scale=scale, dtype=torch.float32)
        wanted.grad = grad.clone()
        torch.nn.utils.clip_grad_norm_([wanted], 1.0)
        optimizer.step()
        kernels.clip_and_update(weights, grad, *state)
        torch.testing.assert_close(weights, wanted.detach(), rtol=5e-7, atol=1e-9)
        assert not grad.any()
