"""The tuned step against the reference."""

from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from models import tokens
from models.micropllm.model import Config
from models.micropllm.training import Reference
from models.micropllm.tuned import Tuned, passes

CPU, GPU = torch.device("cpu"), torch.device("cuda")
TINY = Config(vocab_size=211, width=48, n_layers=3, n_heads=2, context=12, mlp_width=20)


def pair(config, device, dtype, reference_dtype=None, path=None):
    """Built from different seeds, so only the state dict makes them alike. No gain is left at 1."""
    torch.manual_seed(0)
    reference = Reference(config, device, reference_dtype or dtype)
    for parameter in reference.model.parameters():
        if parameter.ndim == 1:
            parameter.data.uniform_(0.5, 1.5)
    tuned = Tuned(config, device, dtype, path=path)
    tuned.model.load_state_dict(reference.model.state_dict())
    return reference, tuned


def batches(config, sequences=3):
    corpus = tokens.generate(config.vocab_size, config.context, seed=0)
    return tokens.batches(corpus, 2, sequences, config.context, seed=0)


def accumulate(trainer, batch):
    """Two micro-batches of unequal weight: the loss, and each parameter's gradient."""
    loss = sum(map(trainer.accumulate, batch.to(trainer.device), (0.3, 0.7)))
    return loss.item(), {name: p.grad for name, p in trainer.model.named_parameters()}


def errors(got, wanted):
    assert list(got) == list(wanted)
    return {name: ((got[name] - wanted[name]).norm() / wanted[name].norm()).item() for name in wanted}


def assert_same_gradients(reference, tuned, batch, tolerance):
    (wanted_loss, wanted), (loss, got) = accumulate(reference, batch), accumulate(tuned, batch)
    assert loss == pytest.approx(wanted_loss, rel=tolerance / 10)
    assert {name: e for name, e in errors(got, wanted).items() if not e < tolerance} == {}


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_loss_and_every_gradient(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(passes, "HEAD_CHUNK", 16)  # two chunks and a short one
    assert_same_gradients(*pair(TINY, CPU, dtype), next(batches(TINY)), tolerance)


def test_steps_move_the_weights_alike():
    reference, tuned = pair(TINY, CPU, torch.float32)
    start = {name: p.clone() for name, p in reference.model.state_dict().items()}
    for batch, _ in zip(batches(TINY), range(8), strict=False):
        assert tuned.step(batch).item() == pytest.approx(reference.step(batch).item(), rel=1e-6)
    got, wanted = ({n: p - start[n] for n, p in t.model.state_dict().items()} for t in (tuned, reference))
    assert max(errors(got, wanted).values()) < 1e-3


def test_weights_loaded_between_micro_batches_are_used():
    reference, tuned = pair(TINY, CPU, torch.float32)
    batch = next(batches(TINY))
    accumulate(tuned, batch)
    reference.model.lm_head.weight.data *= 3
    tuned.model.load_state_dict(reference.model.state_dict())
    tuned.model.flat_grad.zero_()
    assert_same_gradients(reference, tuned, batch, 1e-5)


def test_logits_and_shorter_sequences():
    reference, tuned = pair(TINY, CPU, torch.float32)
    batch = next(batches(TINY))[..., :7]
    torch.testing.assert_close(tuned.model(batch[0]), reference.model(batch[0]))
    assert_same_gradients(reference, tuned, batch, 1e-5)


def test_gradients_may_be_set_to_none():
    reference, tuned = pair(TINY, CPU, torch.float32)
    accumulate(tuned, next(batches(TINY)))
    tuned.model.zero_grad()
    assert_same_gradients(reference, tuned, next(batches(TINY)), 1e-5)


def test_data_parallel_wrapper_reduces_the_gradients():
    reference, tuned = pair(TINY, CPU, torch.float32)

    def double(state, bucket):
        future = torch.futures.Future()
        future.set_result(bucket.buffer() * 2)
        return future

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for trainer in (reference, tuned):
            trainer.module = DistributedDataParallel(trainer.module)
            trainer.module.register_comm_hook(None, double)
        assert_same_gradients(reference, tuned, next(batches(TINY)), 1e-5)
    finally:
        dist.destroy_process_group()
    grads = [p.grad.flatten() for p in tuned.model.parameters()]
    assert torch.equal(torch.cat(grads), tuned.model.flat_grad)


@pytest.mark.gpu
@pytest.mark.parametrize("path", [None, "portable"])
def test_gradients_on_the_gpu_are_as_near_to_fp32_as_the_references(path):
    config = Config()
    batch = next(batches(config, 8))
    exact, tuned = pair(config, GPU, torch.bfloat16, reference_dtype=torch.float32, path=path)
    reference = Reference(config, GPU, torch.bfloat16)
    reference.model.load_state_dict(exact.model.state_dict())
    (exact_loss, wanted), (loss, got), (_, autocast) = (
        accumulate(t, batch) for t in (exact, tuned, reference)
    )
    ours, theirs = errors(got, wanted), errors(autocast, wanted)
    print(
        f"largest error of a gradient: tuned {max(ours.values()):.4f}, reference {max(theirs.values()):.4f}"
    )
    assert loss == pytest.approx(exact_loss, rel=1e-4)
    assert {name: (e, theirs[name]) for name, e in ours.items() if not e < 1.5 * theirs[name]} == {}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "dtype", "path"),
    [
        (replace(Config(), n_layers=2), torch.bfloat16, None),
        (replace(Config(), n_layers=2), torch.float16, "portable"),
        (TINY, torch.bfloat16, "plain"),
    ],
    ids=["kernels", "portable", "plain"],
)
def test_graph_takes_the_references_steps_with_no_sync(config, dtype, path):
    reference, tuned = pair(config, GPU, dtype, path=path)
    start = reference.model.lm_head.weight.detach().clone()
    first, *rest = (batch for batch, _ in zip(batches(config, 8), range(6), strict=False))
    losses = [tuned.step(first)]
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [tuned.step(batch) for batch in rest]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    wanted = [reference.step(batch) for batch in (first, *rest)]
    torch.testing.assert_close(torch.stack(losses), torch.stack(wanted), rtol=1e-3, atol=0)
    # One step more or less would be a sixth of the distance.
    ours, theirs = ((t.model.lm_head.weight - start).norm().item() for t in (tuned, reference))
    assert ours == pytest.approx(theirs, rel=0.01)


@pytest.mark.gpu
def test_loss_over_200_steps_of_real_tokens(real_data):
    config = Config()
    corpus = tokens.open_corpus(real_data / "tokens" / "train.bin", config.vocab_size)
    curves = []
    for variant in (Reference, Tuned):
        torch.manual_seed(0)
        trainer, data = variant(config, GPU, torch.bfloat16), tokens.batches(corpus, 2, 8, 2048, seed=0)
        curves.append(torch.stack([trainer.step(next(data)) for _ in range(200)]))
    wanted, got = curves
    gap = (got / wanted - 1).abs().max()
    print(f"loss {wanted[0]:.4f} to {wanted[-1]:.4f}, tuned {got[0]:.4f} to {got[-1]:.4f}, gap {gap:.3%}")
    assert wanted[-1] < 0.6 * wanted[0]
    assert gap < 0.01
