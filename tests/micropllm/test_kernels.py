"""Each Triton kernel against its namesake in plain PyTorch, which is given fp32 copies of the inputs.

On a GPU the kernels run in bf16. Without one, the plain Triton kernels run in fp32 under Triton's
interpreter, which has to be switched on before Triton is imported, so `test_under_the_interpreter` runs this
file in a fresh process. The Gluon kernels have no interpreter:
without a GPU `tests/kernels` only compiles them.
"""

import copy
import math
import os
from dataclasses import replace

import pytest
import torch

from models.micropllm.model import Config
from models.micropllm.tuned import TunedMicroPLLM, plain
from models.micropllm.tuned.model import kernels_lack
from models.micropllm.tuned.weights import Span
from tests.micropllm.test_tuned import assert_same_gradients, batches, pair

triton = pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE, LOW = (torch.device("cpu"), torch.float32) if INTERPRETED else (torch.device("cuda"), torch.bfloat16)
CONFIG = Config(vocab_size=1001, width=384, n_layers=2, n_heads=4, context=256, mlp_width=128)
# On a GPU, enough that programs take several turns and not all as many.
TOKENS = 256 if INTERPRETED else 11 * 2048
gpu_or_interpreter = pytest.mark.interpreted if INTERPRETED else pytest.mark.gpu


def test_under_the_interpreter(under_the_interpreter):
    assert under_the_interpreter() == []


@pytest.fixture
def kernels(monkeypatch):
    if not INTERPRETED and (lack := kernels_lack(CONFIG, DEVICE, LOW, any_triton=True)):
        pytest.skip(f"needs {lack}")
    from models.micropllm.tuned import kernels

    if INTERPRETED:
        mend_the_interpreter(monkeypatch)
    torch.manual_seed(0)
    return kernels


def mend_the_interpreter(monkeypatch):
    """With a recent NumPy it cannot use a scalar as a loop's bound. Rounding up loses its carry."""
    from triton.runtime import interpreter

    patch_tensor = interpreter._patch_lang_tensor

    def with_index(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    def convert(values, source, target, rounding):
        types = {
            "fp8e4nv": (torch.float8_e4m3fn, torch.uint8),
            "fp8e5": (torch.float8_e5m2, torch.uint8),
            "bf16": (torch.bfloat16, torch.uint16),
            "fp32": (torch.float32, torch.uint32),
        }
        dtype, bits = types[target.name]
        return torch.tensor(values).view(types[source.name][0]).to(dtype).view(bits).numpy()

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", with_index)
    monkeypatch.setattr(interpreter, "_convert_float", convert)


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


def factors(count=TOKENS):
    return torch.rand(count, device=DEVICE) + 0.5


def assert_like_plain(kernels, name, *arguments):
    """Compares the results, and the fp32 arguments, which an operation may update."""
    copies = [a.to(torch.float32, copy=True) if torch.is_tensor(a) else a for a in arguments]
    got, wanted = getattr(kernels, name)(*arguments), getattr(plain, name)(*copies)
    if not isinstance(got, tuple):
        got, wanted = (got,), (wanted,)
    for ours, theirs in zip((*got, *arguments), (*wanted, *copies), strict=True):
        if torch.is_tensor(ours):
            assert_close(ours, theirs)


@gpu_or_interpreter
def test_norm_factor(kernels):
    stream = random(256, 384, scale=1e-3, dtype=torch.float32)
    squares = stream.view(256, 3, 128).square().sum(2)
    assert_close(kernels.rows.norm_factor(squares, 384), plain.round_stream(stream, LOW)[1])


@gpu_or_interpreter
@pytest.mark.parametrize("name", ["norm_backward", "final_norm_backward"])
def test_norm_backward(kernels, name):
    d_stream = random(37, 384, dtype=torch.float32)
    assert_like_plain(kernels, name, random(37, 384), random(37, 384), factors(37), d_stream)


def embedded(ops, values):
    return ops.embed(values, torch.arange(len(values), device=DEVICE), torch.bfloat16)[0]


@gpu_or_interpreter
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_embedding(kernels, dtype):
    from models.micropllm.tuned import portable

    table, ids = random(11, 70, scale=3, dtype=torch.float32), torch.randint(11, (30,), device=DEVICE)
    wanted, _, wanted_factor = plain.embed(table, ids, dtype)
    for ops, wanted_copy in (kernels, wanted), (portable, wanted * wanted_factor[:, None]):
        _, x, factor = ops.embed(table, ids, dtype)
        assert_close(x, wanted_copy)
        assert_close(factor, wanted_factor)
    if INTERPRETED:  # a GPU's assertion ends the process
        with pytest.raises(RuntimeError, match="an input is not an id from 0 to 10"):
            portable.embed(table, torch.tensor([3, 11]), dtype)


def values_of(split):
    from models.micropllm.tuned import portable

    values = torch.zeros_like(split.copy, dtype=torch.float32)
    portable.add_to_rows(values, torch.arange(len(values), device=DEVICE), split)
    return values


@gpu_or_interpreter
def test_a_split_stream_keeps_15_bits_at_worst_and_what_is_not_finite(kernels):
    values = random(5, 70, dtype=torch.float32) * 10.0 ** torch.randint(-30, 30, (5, 70), device=DEVICE)
    halfway, cards_nan = 1 + 2**-8, torch.tensor(0x7FFFFFFF, dtype=torch.int32).view(torch.float32)
    values[0, :7] = torch.tensor([0, halfway, -halfway, 2 - 2**-20, torch.inf, -torch.inf, 0])
    values[0, 6] = cards_nan
    split = embedded(kernels, values)
    torch.testing.assert_close(split.copy, values.bfloat16(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(values_of(split), values, rtol=2**-15, atol=0, equal_nan=True)


@gpu_or_interpreter
def test_split_streams_follow_those_in_fp32(kernels):
    """A stream in bf16 alone would be off by some 4e-3, where 1e-4 is allowed."""
    from models.micropllm.tuned import portable

    def low(*shape):
        return random(*shape, dtype=torch.bfloat16)

    stream = random(7, 384, dtype=torch.float32)
    split = embedded(portable, stream)
    for _ in range(8):
        x, weight = low(7, 8), low(384, 8)
        _, factor = portable.add_to_stream(split, x, weight)
        assert_close(factor, portable.add_to_stream(stream, x, weight)[1])
    assert_close(values_of(split) / factor[:, None], stream)
    for ops in (kernels, portable):
        d_split, d_stream = ops.zero_stream(low(7, 384)), torch.zeros_like(stream)
        for _ in range(8):
            arguments = low(7, 384), low(7, 384), factors(7)
            assert_close(
                ops.norm_backward(*arguments, d_split), ops.norm_backward(*arguments, d_stream).float()
            )
        assert_close(values_of(d_split), d_stream)


@pytest.mark.gpu
def test_products(kernels):
    x, total = random(TOKENS, 128), random(TOKENS, 384, dtype=torch.float32)
    assert_like_plain(kernels, "product", x, random(128, 384))
    assert_like_plain(kernels, "add_product", total, x, random(128, 384))
    assert_like_plain(kernels, "add_to_stream", total, x, random(384, 128))


@pytest.mark.gpu
def test_gelu_both_ways(kernels):
    x, weight = random(TOKENS, 384), random(256, 384, scale=0.15)
    assert_like_plain(kernels, "gelu_layer", x, factors(), weight)
    assert_like_plain(kernels, "gelu_layer", x, None, weight)
    assert_like_plain(kernels, "gelu_backward", x, weight.T.contiguous(), random(TOKENS, 256))


@pytest.mark.gpu
@pytest.mark.parametrize("depth", [128, 768])
def test_a_product_adds_to_a_split_stream(kernels, depth):
    stream = random(TOKENS, 384, dtype=torch.float32)
    split = embedded(kernels, stream)
    for _ in range(3):
        x, weight = random(TOKENS, depth), random(384, depth, scale=0.1)
        rounded, factor = kernels.add_to_stream(split, x, weight)
        assert_close(factor, plain.add_to_stream(stream, x.float(), weight.float())[1])
        assert_close(rounded, stream)
    assert_close(values_of(split), stream)


@gpu_or_interpreter
def test_normalising_a_split_stream(kernels):
    stream, factor = random(7, 384, dtype=torch.float32), factors(7)
    split = embedded(kernels, stream)
    assert_close(kernels.normalise(split, split.copy, factor), stream * factor[:, None])


@gpu_or_interpreter
def test_softmax_of_a_product_with_losses_large_small_and_ignored(kernels, monkeypatch):
    def exponentials(x, weight, targets, shifts):
        powers = (x @ weight.T * math.log2(math.e) - shifts[:, None]).exp2()
        powers[torch.arange(len(weight)) == targets[:, None]] = 0
        return powers, powers.unflatten(1, (-1, 128)).sum(2)

    if INTERPRETED:
        monkeypatch.setattr(kernels.loss, "exponentials", exponentials)
    rows, vocab_size = (8, 384) if INTERPRETED else (1024, 32_000)
    x, weight = random(rows, 384), random(vocab_size, 384, scale=0.1)
    targets = torch.randint(vocab_size, (rows,), device=DEVICE)
    x[1] *= 8
    x[2:4] *= 100
    targets[3], targets[4] = (x[3].float() @ weight.float().T).argmax(), plain.IGNORED
    logits = (x.double() @ weight.double().T).requires_grad_()
    wanted = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
    wanted.sum().backward()
    assert wanted[1] < 62 and wanted[2] > 100

    found = kernels.softmax_of_product(x, weight, targets)
    torch.testing.assert_close(found.losses, wanted.detach().float(), rtol=1e-4, atol=1e-4)
    d_logits = found.unscaled * found.scales[:, None]
    torch.testing.assert_close(d_logits, logits.grad.float(), rtol=1e-2, atol=1e-6)
    assert_close(found.scaled_x[:2], x[:2] * found.scales[:2, None])
    assert not d_logits[4].any() and not found.scaled_x[4].any()


@pytest.mark.gpu
def test_project_qkv(kernels):
    x, weight = random(TOKENS, 384), random(3 * 384, 384)
    assert_like_plain(kernels, "project_qkv", x, factors(), weight, replace(CONFIG, context=2048))


@pytest.mark.gpu
@pytest.mark.parametrize(("head_size", "context"), [(96, 2048), (64, 256), (32, 512)])
def test_attention_both_ways(kernels, head_size, context):
    config = Config(width=4 * head_size, n_heads=4, context=context)
    qkv, d, factor = random(TOKENS, 3 * config.width), random(TOKENS, config.width), factors()
    mixed, saved = kernels.attend(qkv, config)
    wanted, plain_saved = plain.attend(qkv.float(), config)
    assert_close(mixed, wanted)
    got = kernels.attend_backward(d, saved, factor, config)
    wanted = plain.attend_backward(d.float(), plain_saved, factor, config)
    assert_close(got, wanted)
    for ours, theirs in zip(got.chunk(3, 1), wanted.chunk(3, 1), strict=True):
        assert_close(ours.reshape(-1, 16 * config.width), theirs.reshape(-1, 16 * config.width))


@gpu_or_interpreter
@pytest.mark.parametrize("vocab_size", [1001, 32_000, 50_304])
def test_cross_entropy(kernels, vocab_size):
    logits = random(4, vocab_size, scale=5) + 100
    targets = torch.tensor([0, 7, vocab_size // 2, vocab_size - 1], device=DEVICE)
    wanted = logits.to(torch.float32, copy=True)
    assert_close(kernels.cross_entropy(logits, targets), plain.cross_entropy(wanted, targets))
    assert_close(logits, wanted)


@gpu_or_interpreter
def test_cross_entropy_ignores_minus_100(kernels):
    logits, targets = random(4, 1001, scale=5), torch.tensor([-100, 7, -100, 0], device=DEVICE)
    exact = logits.to(torch.float32, copy=True).requires_grad_()
    wanted = torch.nn.functional.cross_entropy(exact, targets, reduction="none")
    wanted.sum().backward()
    losses = kernels.cross_entropy(logits, targets)
    assert_close(losses, wanted.detach())
    assert_close(logits, exact.grad)
    assert not logits[::2].any() and not losses[::2].any()


def assert_same_fp8(got, wanted):
    """A value close to the middle of two may round to either."""
    assert got.unit == wanted.unit and got.rows.dtype == wanted.rows.dtype
    assert got.rows.view(torch.uint8).equal(got.columns.view(torch.uint8).T)
    ours, theirs = got.rows.float(), wanted.rows.float()
    torch.testing.assert_close(ours, theirs, rtol=0.25, atol=torch.finfo(got.rows.dtype).tiny)
    assert (ours != theirs).float().mean() < 0.01


@gpu_or_interpreter
def test_rounding_to_fp8(kernels):
    x = random(144, 272, scale=0.02)
    assert_same_fp8(kernels.to_fp8(x), plain.to_fp8(x))


@gpu_or_interpreter
def test_cross_entropy_to_fp8(kernels):
    logits, targets = random(144, 272, scale=3) + 20, torch.randint(272, (144,), device=DEVICE)
    targets[::5] = -100
    losses, d = kernels.cross_entropy_to_fp8(logits, targets)
    wanted_losses, wanted = plain.cross_entropy_to_fp8(logits, targets)
    assert_close(losses, wanted_losses)
    assert_same_fp8(d, wanted)
    assert not d.rows.float()[::5].any()


@gpu_or_interpreter
def test_cast_weights(kernels):
    ours, theirs = two_models()
    for got, wanted in zip(ours.stacks[:2], theirs.stacks, strict=False):
        got.cast.fill_(torch.nan)
        kernels.cast_weights(got)
        plain.cast_weights(wanted)
        assert torch.equal(got.cast, wanted.cast)


@gpu_or_interpreter
def test_gradients_of_weights_and_gains(kernels):
    ours, theirs = two_models()
    for pick in (lambda block: block.qkv, lambda block: block.mlp[0], lambda block: block.mlp[-1]):
        d_out, x = (random(min(TOKENS, 1024), size) for size in pick(ours.blocks[1]).weight.shape)
        kernels.parameters.weight_gradient(pick(ours.blocks[1]), d_out, x)
        with plain.weight_gradients([(pick(theirs.blocks[1]), d_out.float(), x.float())]):
            pass
    d_head, scale = random(1001, 384, dtype=torch.float32), torch.tensor(0.3, device=DEVICE)
    kernels.add_gradient(ours.head, d_head, scale)
    plain.add_gradient(theirs.head, d_head, scale)
    assert_close(ours.flat_grad.view(-1, 128), theirs.flat_grad.view(-1, 128))


@gpu_or_interpreter
def test_clip_and_update_against_torch_optim(kernels):
    weights = random(3001, scale=0.01, dtype=torch.float32)
    wanted = torch.nn.Parameter(weights.clone())
    optimizer = torch.optim.AdamW([wanted], 1e-4)
    state = torch.zeros_like(weights), torch.zeros_like(weights), weights.new_zeros(())
    spans = [Span(slice(0, 3001), weights.new_tensor(1e-4), (0.9, 0.999), 1e-8, 0.01)]
    for scale in (1, 1e-3, 0.1, 1e-8):  # clipped and not
        grad = random(3001, scale=scale, dtype=torch.float32)
        wanted.grad = grad.clone()
        torch.nn.utils.clip_grad_norm_([wanted], 1.0)
        optimizer.step()
        kernels.clip_and_update(weights, grad, *state, spans)
        torch.testing.assert_close(weights, wanted.detach(), rtol=5e-7, atol=1e-9)
        assert not grad.any()


@gpu_or_interpreter
def test_an_update_that_is_skipped_only_clears_the_gradient(kernels):
    spans = [Span(slice(0, 3001), torch.tensor(1e-4, device=DEVICE), (0.9, 0.999), 1e-8, 0.01)]
    for ops in (kernels, plain):
        weights, grad, mean, square = torch.rand(4, 3001, device=DEVICE)
        steps, before = weights.new_tensor(5), torch.stack([weights, mean, square])
        grad[7] = torch.inf
        ops.clip_and_update(weights, grad, mean, square, steps, spans, weights.new_ones(()))
        assert torch.stack([weights, mean, square]).equal(before) and steps == 5 and not grad.any()


@gpu_or_interpreter
@pytest.mark.parametrize("config", [Config(211, 48, 2, 2, 12, 20), Config(67, 70, 1, 5, 7, 33)], ids=str)
def test_the_portable_path_gives_the_references_loss_and_gradients(kernels, config):
    """In fp32, and at sizes that fill no tile."""
    reference, tuned = pair(config, DEVICE, torch.float32, path="portable")
    assert_same_gradients(reference, tuned, next(batches(config)), 1e-4)


@gpu_or_interpreter
def test_each_span_is_updated_with_its_own_settings(kernels):
    weights, rates = random(3001, scale=0.01, dtype=torch.float32), torch.tensor([1e-4, 3e-4], device=DEVICE)
    spans = [
        Span(slice(0, 1030), rates[0], (0.9, 0.999), 1e-8, 0),
        Span(slice(1030, 3001), rates[1], (0, 0.95), 1e-3, 5),
    ]
    ours = [weights, *torch.zeros(3, 3001, device=DEVICE), weights.new_zeros(())]
    theirs = [tensor.clone() for tensor in ours]
    for _ in range(3):
        theirs[1].copy_(ours[1].normal_())
        kernels.clip_and_update(*ours, spans)
        plain.clip_and_update(*theirs, spans)
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-8)
        rates *= 0.5
