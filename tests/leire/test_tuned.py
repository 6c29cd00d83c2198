"""The parts of the tuned step, each against what it replaces."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from models.leire import loss, model
from models.leire.muon import BatchedMuon
from models.leire.training import LeireTrainer, TunedTrainer
from tests.micropllm.simulated_graphs import simulate_graphs


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)]
)
def test_the_chunked_loss_and_its_gradients_are_cross_entropys(dtype, tolerance, monkeypatch):
    monkeypatch.setattr(loss, "CHUNK", 16)  # two chunks and a short one
    torch.manual_seed(0)
    x, weight = torch.randn(3, 14, 8, requires_grad=True), torch.randn(61, 8, requires_grad=True)
    targets = torch.randint(61, (3, 14))
    targets[1, :5] = -100
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        wanted = F.cross_entropy(F.linear(x, weight).float().flatten(0, 1), targets.flatten())
        got = loss.head_loss(x, weight, targets)
    assert got.item() == pytest.approx(wanted.item(), rel=1e-6)
    gradients = (torch.autograd.grad(100 * value, [x, weight]) for value in (got, wanted))
    assert max(map(distance, *gradients)) < tolerance


def test_the_heads_gradient_stays_finite_in_fp16_when_every_token_pulls_the_same_way():
    x, weight = torch.full((loss.CHUNK, 1), 40.0), torch.zeros(2, 1, requires_grad=True)
    with torch.autocast("cpu", torch.float16):
        loss.head_loss(x, weight, torch.zeros(loss.CHUNK, dtype=torch.long)).backward()
    assert weight.grad.flatten().tolist() == [-20, 20]


@pytest.mark.parametrize("settings", [{}, {"nesterov": False}, {"adjust_lr_fn": "match_rms_adamw"}], ids=str)
def test_batched_muon_takes_pytorchs_steps_and_its_state(settings):
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in [(16, 16), (24, 16), (16, 24), (16, 16), (24, 16), (4, 4)]]
    ours, theirs = ([torch.nn.Parameter(matrix.clone()) for matrix in start] for _ in range(2))
    batched, plain = BatchedMuon(ours, 0.1, **settings), torch.optim.Muon(theirs, 0.1, **settings)
    for step in range(4):
        for size, (a, b) in enumerate(zip(ours[:-1], theirs, strict=False)):  # the last has no gradient
            a.grad = torch.randn_like(a) * 10.0**-size
            b.grad = a.grad.clone()
        batched.step()
        plain.step()
        if step == 1:
            batched.load_state_dict(copy.deepcopy(plain.state_dict()))
    assert ours[-1].equal(start[-1])
    # Both iterate in bf16, where the order of a sum can move a result by one step of 0.8%.
    for a, b, origin in zip(ours[:-1], theirs, start, strict=False):
        assert distance(a - origin, b - origin) < 0.01


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_captured_step_skips_overflows_and_follows_schedules_as_the_eager_one(device, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda stage, **_: stage)
    if device == "cpu":
        simulate_graphs(monkeypatch)
    config = replace(model.PRESETS["small"], vocab_size=64)
    batch = torch.randint(64, (2, 2, 25), generator=torch.Generator().manual_seed(0))
    found = []
    for kind, trainer_kind in ((model.Gather, LeireTrainer), (model.ChunkedGather, TunedTrainer)):
        torch.manual_seed(0)
        trainer = trainer_kind(kind(config).to(device), torch.float16)
        trainer._graphs = True
        parts = trainer.optimizers.muon, trainer.optimizers.adamw
        schedules = [torch.optim.lr_scheduler.ExponentialLR(part, 1.5) for part in parts]
        losses = []
        for step in range(7):
            scale = 2.0**60 if step in (2, 3) else 2.0**10
            trainer.scaler.load_state_dict(trainer.scaler.state_dict() | {"scale": scale})
            losses.append(trainer.step(batch).item())
            for schedule in schedules:
                schedule.step()
        assert trainer.skipped == [False, False, True, True, False, False, False]
        assert (trainer.optimizers.updates, trainer.skipped_steps()) == (5, 2)
        found.append([losses[0] - value for value in losses])
    assert trainer._recording
    assert found[1] == pytest.approx(found[0], rel=0.03)


def test_resuming_from_gather_to_tuned_and_back(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda stage, **_: stage)
    simulate_graphs(monkeypatch)
    config = replace(model.PRESETS["small"], vocab_size=64)
    plain, tuned = (model.Gather, LeireTrainer), (model.ChunkedGather, TunedTrainer)

    def losses(legs):
        torch.manual_seed(0)
        batches = iter(torch.randint(64, (9, 1, 2, 25)))
        found, state = [], None
        for (kind, trainer_kind), steps in legs:
            trainer = trainer_kind(kind(config), torch.float32)
            trainer._graphs = True
            if state:
                trainer.load_state_dict(state)
            found += [trainer.step(next(batches)).item() for _ in range(steps)]
            state = trainer.state_dict()
        return found

    assert losses([(plain, 3), (tuned, 3), (plain, 3)]) == pytest.approx(losses([(plain, 9)]), rel=1e-5)
