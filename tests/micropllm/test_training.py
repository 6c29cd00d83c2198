"""The tuned model in someone else's loop, and the trainers in a long run: schedules, groups and resuming."""

import copy
import io
from itertools import islice

import pytest
import torch
from torch.optim import lr_scheduler

from models import tokens
from models.micropllm.model import Config, MicroPLLM
from models.micropllm.training import Reference
from models.micropllm.tuned import Tuned, TunedMicroPLLM, plain
from models.micropllm.tuned.parallel import MicroBatch
from tests.micropllm.simulated_graphs import simulate_graphs

CPU, GPU = torch.device("cpu"), torch.device("cuda")
TINY = Config(vocab_size=61, width=16, n_layers=2, n_heads=2, context=8, mlp_width=12)
SMALLEST_FOR_KERNELS = Config(vocab_size=512, width=128, n_layers=2, n_heads=4, context=256, mlp_width=128)
GROUPS = {r"ln_": {"weight_decay": 0.0, "lr": 3e-2}, "lm_head": {"betas": (0.8, 0.9), "weight_decay": 2.0}}


def batches(count, config=TINY):
    corpus = tokens.generate(config.vocab_size, config.context, seed=0)
    return list(islice(tokens.batches(corpus, 2, 3, config.context, seed=0), count))


def models(config=TINY, device=CPU, dtype=torch.float32):
    torch.manual_seed(0)
    reference, tuned = MicroPLLM(config).to(device), TunedMicroPLLM(config, device, dtype)
    tuned.load_state_dict(reference.state_dict())
    return reference, tuned


def loss_of(model):
    sequences = batches(1, model.config)[0][0].to(model.cos.device)
    return model(sequences[:, :-1], sequences[:, 1:])


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def curve(model, optimizer, steps=5):
    def closure():
        loss = loss_of(model)
        optimizer.zero_grad()  # sets them to None, and between the two passes
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


OPTIMIZERS = {
    **{
        name: lambda parameters, kind=kind: kind(parameters, lr=1e-2)
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "SparseAdam", "Muon", "LBFGS")
    },
    "Muon": lambda parameters: torch.optim.Muon([p for p in parameters if p.ndim == 2], 1e-3),
    # At its own rate. A small one makes it find the curvature from differences that are mostly rounding.
    "LBFGS": lambda parameters: torch.optim.LBFGS(parameters, max_iter=1),
    "fused AdamW": lambda parameters: torch.optim.AdamW(parameters, 1e-2, fused=True),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, fused=True),
    "foreach Adam": lambda parameters: torch.optim.Adam(parameters, 1e-2, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_optimiser_trains_the_tuned_model(name):
    wanted, got = (curve(model, OPTIMIZERS[name](model.parameters())) for model in models())
    assert got == pytest.approx(wanted, rel=1e-4)
    assert got[-1] < got[0] * (1 - 5e-4)


@pytest.mark.gpu
def test_fused_adamw_trains_the_kernels():
    pair = models(SMALLEST_FOR_KERNELS, GPU, torch.bfloat16)
    wanted, got = (curve(model, torch.optim.AdamW(model.parameters(), fused=True), 10) for model in pair)
    assert got == pytest.approx(wanted, rel=1e-2)
    assert got[-1] < 0.95 * got[0]


def test_writes_through_data_are_used_and_can_be_undone():
    curves = []
    for model in models():
        weight = model.lm_head.weight
        losses = [loss_of(model).item()]
        weight.data.mul_(3)
        losses.append(loss_of(model).item())
        kept, weight.data = weight.data, weight.data * 2
        losses.append(loss_of(model).item())
        weight.data = kept
        losses.append(loss_of(model).item())
        curves.append(losses + curve(model, torch.optim.SGD(model.parameters(), 0.1), 2))
    assert curves[1] == pytest.approx(curves[0], rel=1e-6)
    assert curves[1][0] < curves[1][1] == curves[1][3] < curves[1][2]


def test_a_frozen_parameter_stays_and_a_copy_trains_alone():
    reference, tuned = models()
    twin, start = copy.deepcopy(tuned), tuned.weights.flat.clone()
    for model in (reference, twin):
        model.lm_head.requires_grad_(False)
    wanted, got = (curve(model, torch.optim.AdamW(model.parameters(), 1e-2)) for model in (reference, twin))
    assert got == pytest.approx(wanted, rel=1e-5)
    assert torch.equal(twin.lm_head.weight, tuned.lm_head.weight)
    assert torch.equal(tuned.weights.flat, start)


def test_a_gradient_that_autograd_made_is_added_to():
    pair, short = models(), batches(1)[0][0][:, :4]
    for model in pair:
        model.zero_grad()
        model(short[:, :-1], short[:, 1:]).backward()
        loss_of(model).backward()
    torch.testing.assert_close(pair[1].flat_grad, gradient(pair[0]))


def test_parameters_that_the_passes_cannot_follow_are_an_error():
    tied, halved = models()[1], models()[1].bfloat16()
    tied.lm_head.weight = tied.tok_emb.weight
    with pytest.raises(RuntimeError, match="replaced, added or tied"):
        loss_of(tied)
    with pytest.raises(RuntimeError, match="must keep their device, dtype and size"):
        loss_of(halved)


@pytest.mark.parametrize("share", [0.4, 1])
@pytest.mark.parametrize(
    ("where", "tolerance"),
    [((), 1e-5), pytest.param((SMALLEST_FOR_KERNELS, GPU, torch.bfloat16), 2e-2, marks=pytest.mark.gpu)],
    ids=["plain", "kernels"],
)
def test_a_target_of_minus_100_is_ignored(share, where, tolerance):
    reference, tuned = models(*where)
    sequences = batches(1, tuned.config)[0][0].to(tuned.cos.device)
    inputs, targets = sequences[:, :-1], sequences[:, 1:].clone()
    targets[torch.rand(targets.shape) < share] = -100
    wanted, got = reference(inputs, targets), tuned(inputs, targets)
    (wanted + got).backward()
    assert got.item() == pytest.approx(wanted.item(), rel=tolerance / 10, nan_ok=True)
    assert (gradient(tuned) - gradient(reference)).norm() <= tolerance * gradient(reference).norm()


@pytest.mark.parametrize("target", [-1, -101, 61, 2**32])
def test_any_other_target_out_of_range_is_an_error(target):
    inputs = torch.zeros(1, 8, dtype=torch.long)
    with pytest.raises(RuntimeError, match="neither -100 nor an id from 0 to 60"):
        models()[1](inputs, inputs.index_fill(1, torch.tensor(3), target))


class Trainers:
    """Builds trainers whose tuned step runs in one of the ways that it can."""

    def __init__(self, how):
        self.how, self.where, self.tolerance = how, (TINY, CPU, torch.float32), 1e-5
        if how == "graph":
            self.where, self.tolerance = (SMALLEST_FOR_KERNELS, GPU, torch.bfloat16), 1e-2

    def build(self, kind, seed=0, groups=GROUPS):
        torch.manual_seed(seed)
        trainer = kind(*self.where, groups=groups)
        trainer.optimizer.param_groups[0]["lr"] = 3e-3
        if self.how == "simulated graph":
            trainer._graphs = True
        return trainer

    def losses(self, trainer, start, stop, scheduler=None):
        found = []
        for batch in batches(stop, self.where[0])[start:]:
            found.append(trainer.step(batch).item())
            if scheduler:
                scheduler.step()
        return found


@pytest.fixture(params=["eager", "simulated graph", pytest.param("graph", marks=pytest.mark.gpu)])
def trainers(request, monkeypatch):
    if request.param == "simulated graph":
        simulate_graphs(monkeypatch)
    return Trainers(request.param)


def test_schedules_and_groups(trainers):
    pair = trainers.build(Reference), trainers.build(Tuned)
    wanted, got = (trainers.losses(t, 0, 7, lr_scheduler.CosineAnnealingLR(t.optimizer, 7)) for t in pair)
    assert got == pytest.approx(wanted, rel=trainers.tolerance)
    assert (pair[1]._recording is None) == (trainers.how == "eager")

    # The schedule has ended at zero, so only the group that is given a rate may move.
    tuned = pair[1]
    tuned.optimizer.param_groups[1]["lr"] = 1e-2
    before = copy.deepcopy(tuned.model.state_dict())
    trainers.losses(tuned, 7, 8)
    moved = {name for name, value in tuned.model.state_dict().items() if not value.equal(before[name])}
    assert moved == {name for name in before if "ln_" in name}


def test_a_schedule_of_betas_is_followed_or_refused(trainers):
    pair = trainers.build(Reference), trainers.build(Tuned)
    runs = [(t, 0, 6, lr_scheduler.OneCycleLR(t.optimizer, 1e-2, total_steps=10)) for t in pair]
    if trainers.how == "eager":
        assert trainers.losses(*runs[1]) == pytest.approx(trainers.losses(*runs[0]), rel=1e-5)
    else:
        with pytest.raises(RuntimeError, match="cycle_momentum=False"):
            trainers.losses(*runs[1])


def test_a_trainer_sees_data_written_between_steps(trainers):
    curves = []
    for trainer in (trainers.build(Reference), trainers.build(Tuned)):
        trainers.losses(trainer, 0, 2)
        trainer.model.lm_head.weight.data.mul_(5)
        curves.append(trainers.losses(trainer, 2, 4))
    assert curves[1] == pytest.approx(curves[0], rel=trainers.tolerance)
    if trainers.how != "eager":
        trainer.model.lm_head.weight.data = trainer.model.lm_head.weight.data * 2
        with pytest.raises(RuntimeError, match="new memory after the step was captured"):
            trainers.losses(trainer, 4, 5)


def test_the_tuned_trainer_takes_another_optimiser(trainers):
    pair = trainers.build(Reference), trainers.build(Tuned)
    for trainer in pair:
        trainer.model.ln_f.requires_grad_(False)
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 0.5, momentum=0.9)
    wanted, got = (trainers.losses(trainer, 0, 4) for trainer in pair)
    assert got == pytest.approx(wanted, rel=trainers.tolerance)


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_resuming_from_reference_to_tuned_and_back(trainers):
    wanted = trainers.losses(trainers.build(Reference), 0, 12)
    got, state = [], None
    for leg, kind in enumerate([Reference, Tuned, Tuned, Reference]):
        trainer = trainers.build(kind, seed=leg)
        if state:
            trainer.load_state_dict(through_a_file(state))
        got += trainers.losses(trainer, 3 * leg, 3 * leg + 3)
        state = trainer.state_dict()
    assert got == pytest.approx(wanted, rel=trainers.tolerance)
    assert {int(entry["step"]) for entry in state["optimizer"]["state"].values()} == {12}


@pytest.mark.parametrize("kind", [Reference, Tuned])
@pytest.mark.parametrize("saved_at", [0, 2])
def test_a_running_trainer_goes_back_to_a_state_as_often_as_asked(trainers, kind, saved_at):
    source, trainer = trainers.build(Reference), trainers.build(kind, seed=1)
    trainers.losses(source, 0, saved_at)
    state = source.state_dict()
    wanted = trainers.losses(source, saved_at, 5)
    trainers.losses(trainer, 0, 2)
    for _ in range(2):
        trainer.load_state_dict(state)
        assert trainers.losses(trainer, saved_at, 5) == pytest.approx(wanted, rel=trainers.tolerance)


def test_pytorchs_adamw_loads_the_tuned_optimisers_state():
    trainers = Trainers("eager")
    tuned, reference = trainers.build(Tuned), trainers.build(Reference)
    trainers.losses(tuned, 0, 2)
    reference.model.load_state_dict(tuned.model.state_dict())
    reference.optimizer.load_state_dict(through_a_file(tuned.optimizer.state_dict()))
    assert trainers.losses(reference, 2, 5) == pytest.approx(trainers.losses(tuned, 2, 5), rel=1e-5)


def test_groups_and_states_that_cannot_be_honoured_are_named():
    trainers = Trainers("eager")
    with pytest.raises(ValueError, match="'bias' matches no parameter"):
        trainers.build(Tuned, groups={"bias": {"lr": 0}})
    with pytest.raises(ValueError, match="sets learning_rate, which is none of lr"):
        trainers.build(Tuned, groups={"ln_": {"learning_rate": 0}})
    with pytest.raises(ValueError, match="other parameter groups"):
        trainers.build(Tuned, groups={}).load_state_dict(trainers.build(Reference).state_dict())

    reference, tuned = trainers.build(Reference), trainers.build(Tuned)
    for trainer in (reference, tuned):
        trainer.model.ln_f.requires_grad_(False)
    with pytest.raises(ValueError, match=r"ln_f\.weight is frozen"):
        trainers.losses(tuned, 0, 1)
    trainers.losses(reference, 0, 1)
    with pytest.raises(ValueError, match="unequal numbers of steps"):
        tuned.load_state_dict(reference.state_dict())


def test_a_step_casts_the_weights_once_and_updates_them_in_one_call(monkeypatch):
    casts, updates = [], []
    monkeypatch.setattr(plain, "adamw", lambda *_, **__: updates.append(1))
    monkeypatch.setattr(plain, "cast_weights", casts.append)
    tuned = Tuned(TINY, CPU, torch.float32)
    tuned.step(batches(1)[0])
    assert (len(casts), len(updates)) == (len(tuned.model.weights.stacks), 1)


def test_data_parallel_graphs_cast_the_weights_after_each_update(monkeypatch):
    simulate_graphs(monkeypatch)
    trainers = Trainers("eager")
    tuned = trainers.build(Tuned)
    module, got = MicroBatch(tuned), []
    for first, second in batches(4):
        losses = (
            module._replay(first, 0.5, same_weights=False),
            module._replay(second, 0.5, same_weights=True),
        )
        tuned.update()
        got.append(sum(losses).item())
    assert got == pytest.approx(trainers.losses(trainers.build(Reference), 0, 4), rel=1e-5)
    assert len(module._graphs) == 2
