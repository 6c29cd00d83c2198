"""What a real run needs of the trainers: schedules, parameter groups and resuming."""

import io
import math

import pytest
import torch
import torch.distributed as dist
from torch.optim import lr_scheduler

from models.detector.captured import CapturedTrainer
from models.detector.criterion import tuned
from models.detector.divergence import Diverged
from models.detector.training import Trainer
from tests.detector.test_training import REFERENCE, TUNED, batch, both, build, distance, everything, flat
from tests.micropllm.simulated_graphs import simulate_graphs

GROUPS = {"^backbone": {"lr": 1e-4}, "norm": {"weight_decay": 0.0}}


def losses(trainer, start, stop):
    return [trainer.step(batch(seed=seed)).item() for seed in range(start, stop)]


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.fixture(params=["simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def graph_device(request, monkeypatch):
    if request.param == "cuda":
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield "cuda"
        return
    simulate_graphs(monkeypatch)
    # No graph can hold SciPy's solver, so nothing is matched and the denoising queries do the teaching.
    monkeypatch.setattr(tuned, "assign", lambda cost, counts: torch.full_like(cost[:, :, 0], -1).long())
    yield "cpu"


@both
def test_the_warm_up_multiplies_each_groups_scheduled_rate(speedups):
    trainer, used = build(speedups, learning_rate=1e-3, warmup_steps=2, groups=GROUPS), []
    groups = trainer.optimiser.param_groups
    scheduler = lr_scheduler.ExponentialLR(trainer.optimiser, 0.1)
    trainer.optimiser.register_step_pre_hook(lambda *_: used.append([group["lr"] for group in groups]))
    for _ in range(3):
        trainer.step(batch())
        scheduler.step()
    assert used == [pytest.approx([1e-3 * share, 1e-4 * share, 1e-3 * share]) for share in (0.5, 0.1, 0.01)]
    assert [group["weight_decay"] for group in groups] == [1e-4, 1e-4, 0]
    assert groups[1]["params"] == list(trainer.model.backbone.parameters())
    assert sum(len(group["params"]) for group in groups) == len(trainer.parameters)


def test_a_graph_follows_each_groups_rate(graph_device):
    trainer = build(TUNED, CapturedTrainer, graph_device, learning_rate=1e-3, warmup_steps=2, groups=GROUPS)
    factors = [lambda step: step < 2, lambda step: step > 0, lambda step: 0]
    scheduler, moves = lr_scheduler.LambdaLR(trainer.optimiser, factors), []
    for _ in range(3):
        before = [flat(group["params"]) for group in trainer.optimiser.param_groups]
        trainer.step(batch())
        scheduler.step()
        after = [flat(group["params"]) for group in trainer.optimiser.param_groups]
        moves.append([(new - old).abs().max().item() for new, old in zip(after, before, strict=True)])
    # In Adam's first steps the weight that moves furthest moves by the rate.
    assert moves == [
        pytest.approx(rates, rel=0.03) for rates in ([5e-4, 0, 0], [1e-3, 1e-4, 0], [0, 1e-4, 0])
    ]
    assert len(trainer.graphs) == 1


def test_a_joined_graph_makes_its_exchanges_in_every_replay_and_none_in_rehearsal(graph_device, monkeypatch):
    """The other rank is made up: it has the same boxes and the same gradients."""
    calls = []

    def exchange(bucket, last):
        calls.append("last" if last else "bucket")
        bucket.mul_(2)

    alone, joined = (build(TUNED, CapturedTrainer, graph_device, learning_rate=1e-3) for _ in range(2))
    wanted = losses(alone, 0, 3)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    monkeypatch.setattr(dist, "all_reduce", lambda counts: (calls.append("counts"), counts.mul_(2)))
    with pytest.raises(ValueError, match="call join"):
        joined.capture([])
    joined.join(exchange)
    assert [2 * loss for loss in losses(joined, 0, 3)] == pytest.approx(wanted, rel=1e-3)
    assert calls == 3 * ["counts", "bucket", "bucket", "last"]
    moments = (flat(state["exp_avg"] for state in t.optimiser.state.values()) for t in (joined, alone))
    assert distance(*moments) < 0.02


def test_a_graph_refuses_what_it_cannot_follow(graph_device):
    trainer = build(TUNED, CapturedTrainer, graph_device)
    trainer.optimiser = torch.optim.SGD(trainer.parameters)
    with pytest.raises(ValueError, match="needs fused Adam or AdamW"):
        trainer.step(batch())
    trainer.optimiser = torch.optim.AdamW(trainer.parameters, fused=True)
    trainer.step(batch())
    trainer.optimiser.param_groups[0]["weight_decay"] = 0.5
    with pytest.raises(RuntimeError, match="weight_decay changed after the step was captured"):
        trainer.step(batch())
    trainer.optimiser = torch.optim.AdamW(trainer.parameters, fused=True)
    with pytest.raises(RuntimeError, match="optimiser was replaced"):
        trainer.step(batch())


@both
def test_a_resumed_run_is_the_same_bit_for_bit(speedups):
    trainer, resumed = build(speedups, warmup_steps=4), build(speedups, warmup_steps=4, seed=1)
    losses(trainer, 0, 2)
    resumed.load_state_dict(through_a_file(trainer.state_dict()))
    assert losses(resumed, 2, 4) == losses(trainer, 2, 4)
    assert everything(resumed).equal(everything(trainer))


@pytest.mark.parametrize(("saving", "loading"), [(REFERENCE, TUNED), (TUNED, REFERENCE)], ids=["to", "from"])
def test_resuming_between_reference_and_tuned(saving, loading):
    trainer, resumed = (build(speedups, warmup_steps=4, groups=GROUPS) for speedups in (saving, loading))
    losses(trainer, 0, 2)
    start = flat(trainer.parameters)
    resumed.load_state_dict(trainer.state_dict())
    assert losses(resumed, 2, 4) == pytest.approx(losses(trainer, 2, 4), rel=1e-3)
    # Moments in the wrong layout would send the convolutions' weights elsewhere.
    assert distance([flat(resumed.parameters) - start], [flat(trainer.parameters) - start]) < 0.05
    assert all(bool(group["fused"]) == loading.fused_adamw for group in resumed.optimiser.param_groups)


@pytest.mark.parametrize("captured_first", [False, True])
def test_a_graph_resumes(graph_device, captured_first):
    config = {"device": graph_device, "learning_rate": 1e-5, "warmup_steps": 4, "groups": GROUPS}
    eager, captured = build(TUNED, Trainer, **config), build(TUNED, CapturedTrainer, **config)
    losses(eager, 0, 2)
    start = flat(eager.parameters)
    if captured_first:
        losses(captured, 7, 8)
    captured.load_state_dict(through_a_file(eager.state_dict()))
    assert losses(captured, 2, 4) == pytest.approx(losses(eager, 2, 4), rel=1e-3)
    assert distance([flat(captured.parameters) - start], [flat(eager.parameters) - start]) < 0.05
    assert (captured.steps, captured.skipped_steps(), captured.ema.updates) == (4, 0, 4)


def test_a_diverged_run_is_not_saved_and_can_go_back():
    trainer = build(TUNED)
    losses(trainer, 0, 1)
    state, wanted = trainer.state_dict(), losses(trainer, 1, 2)
    for _ in range(2):
        trainer.model.decoder.first_box.layers[0].bias.data[0] = math.nan
        with pytest.raises(Diverged, match="at step 3"):
            trainer.step(batch())
        with pytest.raises(Diverged):
            trainer.state_dict()
        trainer.load_state_dict(state)
        assert losses(trainer, 1, 2) == wanted
