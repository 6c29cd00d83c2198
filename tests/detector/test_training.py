import copy
import math
import subprocess
import sys
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from models.detector import aside, spreading, synthetic
from models.detector.captured import CapturedTrainer, Shape, rehearsal
from models.detector.config import PRESETS, CriterionConfig
from models.detector.criterion import tuned
from models.detector.data.batch import Batch, Target
from models.detector.divergence import Diverged
from models.detector.model import Detector
from models.detector.training import EVERY_SPEEDUP, Speedups, Trainer, TrainingConfig

CRITERION = CriterionConfig(denoising=30, suppress=synthetic.SUPPRESS, ignore_tags=synthetic.IGNORE_TAGS)
REFERENCE, TUNED = Speedups(), EVERY_SPEEDUP
both = pytest.mark.parametrize("speedups", [REFERENCE, TUNED], ids=["reference", "tuned"])


def build(speedups, kind=Trainer, device="cpu", **config):
    torch.manual_seed(0)
    model = Detector(PRESETS["smoke"])
    with torch.no_grad():
        for parameter in model.parameters():  # or the layers behind those that start at zero get no gradient
            parameter += 0.02 * torch.randn_like(parameter) * parameter.requires_grad
    return kind(model.to(device), CRITERION, TrainingConfig(**{"precision": "fp32", **config}), speedups)


def batch(counts=(5, 2), side=64, seed=0):
    generator = torch.Generator().manual_seed(seed)
    targets = [
        Target(torch.randint(12, (n,), generator=generator), 0.1 + torch.rand(n, 4, generator=generator) / 2)
        for n in counts
    ]
    shape = len(counts), 3, side, side
    return Batch(torch.randint(256, shape, dtype=torch.uint8, generator=generator), targets)


def flat(tensors):
    return torch.cat([tensor.detach().flatten().double() for tensor in tensors])


def distance(found, wanted):
    return ((flat(found) - flat(wanted)).norm() / flat(wanted).norm()).item()


def loss_and_gradients(trainer, given):
    loss = trainer.loss(trainer.transfer(given))
    return loss.item(), torch.autograd.grad(loss, trainer.parameters)


@pytest.fixture(autouse=True)
def no_tf32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("counts", [(5, 2), (0, 0), (40, 0)], ids=["usual", "no boxes", "crowded"])
def test_tuned_has_the_references_loss_and_a_gradient_for_every_parameter(counts, device):
    (loss, gradients), (wanted_loss, wanted) = (
        loss_and_gradients(build(speedups, device=device), batch(counts)) for speedups in (TUNED, REFERENCE)
    )
    assert loss == pytest.approx(wanted_loss, rel=1e-5)
    assert distance(gradients, wanted) < 1e-3


def test_one_cast_for_all_weights_is_what_autocast_does():
    (loss, gradients), (wanted_loss, wanted) = (
        loss_and_gradients(build(replace(REFERENCE, fused_kernels=fused), precision="bf16"), batch())
        for fused in (True, False)
    )
    assert loss == wanted_loss
    assert distance(gradients, wanted) < 1e-6 and {g.dtype for g in gradients} == {torch.float32}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gradients_that_are_taken_aside_are_autograds(device, monkeypatch):
    def late(*arguments, of_conv=aside._of_conv):
        """So that the main stream runs ahead, into any memory that is not held for the second."""
        if device == "cuda":
            torch.cuda._sleep(10_000_000)
        return of_conv(*arguments)

    def gradients(two_streams):
        trainer = build(TUNED, device=device, precision="bf16")
        trainer.module.two_streams = two_streams
        return loss_and_gradients(trainer, batch())[1]

    monkeypatch.setattr(aside, "_of_conv", late)
    wanted = gradients(two_streams=False)
    # On a GPU, deformable attention adds in any order, and bf16 rounds that up.
    tolerance = {"cpu": 1e-6, "cuda": 0.05}[device]
    for found, expected in zip(gradients(two_streams=True), wanted, strict=True):
        if expected.dim() > 1:
            assert distance([found], [expected]) <= tolerance
    assert distance(gradients(two_streams=True), wanted) <= tolerance


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_an_update_in_shares_has_pytorchs_bits_and_obeys_a_scaler(device):
    def train(kind, clip):
        generator, scaler, hooked = torch.Generator().manual_seed(0), torch.amp.GradScaler(device), []
        weights = [torch.randn(3 * n, generator=generator).to(device).requires_grad_() for n in range(1, 24)]
        groups = [{"params": weights[:19]}, {"params": weights[19:], "lr": 0.5, "amsgrad": True}]
        optimiser = kind(groups, fused=True)
        optimiser.register_step_pre_hook(lambda *_: hooked.append(1))
        for factor in (1, math.inf, 3):
            optimiser.zero_grad()
            scaler.scale(factor * sum(weight.square().sum() for weight in weights[1:])).backward()
            scaler.unscale_(optimiser)
            clip(weights, 0.1)
            scaler.step(optimiser)
            scaler.update()
        assert len(hooked) == 3 and optimiser.state[weights[1]]["step"] == 2
        return flat(weights), flat(weight.grad for weight in weights[1:])

    plain = train(torch.optim.AdamW, torch.nn.utils.clip_grad_norm_)
    assert train(spreading.SpreadAdamW, torch.nn.utils.clip_grad_norm_)[0].equal(plain[0])
    for found, wanted in zip(train(spreading.SpreadAdamW, spreading.clip_gradients), plain, strict=True):
        assert distance([found], [wanted]) < 1e-6  # the norm is summed in another order


def test_frozen_layers_leave_no_work_on_the_second_stream(monkeypatch):
    started = []
    monkeypatch.setattr(aside.Aside, "_start_waiting", lambda self: started.append(self))
    trainer = build(TUNED, precision="bf16")
    trainer.module.two_streams = True
    for module in trainer.model.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Linear):
            module.requires_grad_(False)

    trainer.loss(trainer.transfer(batch())).backward()

    assert trainer.model.backbone.stem.entry.norm.weight.grad.any()
    assert not started


@pytest.mark.slow
def test_both_variants_learn_a_batch_alike():
    curves = []
    for speedups in (REFERENCE, TUNED):
        trainer = build(speedups, learning_rate=3e-3, warmup_steps=3)
        curves.append([trainer.step(batch()).item() for _ in range(60)])
    assert curves[1][:2] == pytest.approx(curves[0][:2], rel=1e-3)
    # From the third step on, the CPU's rounding alone moves a single loss by up to 15%.
    assert fmean(curves[1][10:20]) == pytest.approx(fmean(curves[0][10:20]), rel=0.1)
    for curve in curves:
        assert fmean(curve[-20:]) < 0.85 * curve[0]


@both
def test_a_step_clips_warms_up_averages_and_marks_its_stages(speedups):
    trainer, marks, norms = build(speedups, learning_rate=1e-2, warmup_steps=10, weight_decay=0), [], []
    trainer.mark = marks.append
    trainer.optimiser.register_step_pre_hook(
        lambda *_: norms.append(flat(p.grad for p in trainer.parameters).norm().item())
    )
    before = flat(trainer.parameters)
    trainer.step(batch())
    after = flat(trainer.parameters)

    assert marks == ["transfer", "forward", "criterion", "backward", "optimiser", "EMA"]
    assert norms == pytest.approx([0.1], rel=1e-4)
    assert (after - before).abs().max() == pytest.approx(1e-3, rel=1e-2)  # Adam's first step is its rate
    averaged = flat(
        trainer.ema.module.get_parameter(n) for n, p in trainer.model.named_parameters() if p.requires_grad
    )
    torch.testing.assert_close(
        averaged, after.lerp(before, 0.9999 * (1 - math.exp(-0.001))), atol=1e-8, rtol=3e-7
    )


@both
@pytest.mark.parametrize(("debug_nan", "subject"), [(False, "the loss"), (True, "a box")])
def test_divergence_stops_the_run_and_names_the_step(speedups, debug_nan, subject):
    trainer = build(speedups, debug_nan=debug_nan)
    trainer.step(batch())
    trainer.model.decoder.first_box.layers[0].bias.data[0] = math.nan
    with pytest.raises(Diverged, match=f"^{subject} was not finite at step 2$"):
        trainer.step(batch())


def everything(trainer):
    moments = [value for state in trainer.optimiser.state.values() for value in state.values()]
    return flat([*trainer.model.state_dict().values(), *trainer.ema.module.state_dict().values(), *moments])


def test_a_rehearsal_leaves_no_trace():
    rehearsed, plain = build(TUNED), build(TUNED)
    other = copy.deepcopy(rehearsed).transfer(batch(seed=1))
    for _ in range(2):  # before the optimiser has any state, and after
        with rehearsal(rehearsed):
            rehearsed._backward(other)
            rehearsed._update(0.5, 0.5)
        assert rehearsed.step(batch()) == plain.step(batch())
        assert everything(rehearsed).equal(everything(plain))


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen.append((str(func), getattr(result, "shape", None)))
        return result


def test_within_a_bucket_the_work_is_the_same_and_nothing_reads_a_value(monkeypatch):
    """What a CUDA graph needs, checked without one. A GPU solves the assignments in a kernel."""
    monkeypatch.setattr(tuned, "assign", lambda cost, counts: torch.full_like(cost[:, :, 0], -1).long())
    trainer, traces, share = build(TUNED), [], torch.tensor(0.5)
    trainer.step(batch())
    for counts in ((0, 0), (25, 3)):
        inputs = trainer.transfer(batch(counts))
        with Operators() as operators:
            trainer._backward(inputs)
            trainer._update(share, share)
        traces.append([entry for entry in operators.seen if "profiler" not in entry[0]])
    assert traces[0] == traces[1]
    names = [name.split(".")[1] for name, _ in traces[0]]
    assert not {"_local_scalar_dense", "nonzero", "masked_select", "equal"} & set(names)
    assert "lift_fresh" not in names  # a tensor made from Python's numbers, which a GPU would have to be sent


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_graphs_do_what_the_uncaptured_step_does_and_never_sync(precision):
    config = {"device": "cuda", "precision": precision, "learning_rate": 1e-5, "warmup_steps": 4}
    captured, eager = build(TUNED, CapturedTrainer, **config), build(TUNED, **config)
    start = flat(eager.parameters)
    batches = [
        batch(),
        batch((30, 1), 96),
        batch((0, 0)),
        batch((2, 9), 96),
        batch(seed=1),
        batch((30, 1), 96),
    ]
    captured.capture([Shape((2, 3, 64, 64), torch.uint8, 25), Shape((2, 3, 96, 96), torch.uint8, 50)])
    losses = [captured.step(given) for given in batches[:4]]  # the fourth is captured when it is met
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses += [captured.step(given) for given in batches[4:]]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    wanted = [eager.step(given) for given in batches]

    assert len(captured.graphs) == 3
    assert flat(losses).tolist() == pytest.approx(
        flat(wanted).tolist(), rel=1e-3 if precision == "fp32" else 3e-2
    )
    assert captured.skipped_steps() == eager.skipped_steps()
    assert captured.scaler.get_scale() == eager.scaler.get_scale()
    assert captured.ema.module.backbone.stem.entry.norm.num_batches_tracked == len(batches)
    if precision == "fp32":
        assert distance([flat(captured.parameters) - start], [flat(eager.parameters) - start]) < 0.05
        assert distance([everything(captured)], [everything(eager)]) < 1e-5


@pytest.mark.gpu
def test_a_graph_names_the_step_that_diverged():
    trainer = build(TUNED, CapturedTrainer, "cuda")
    trainer.step(batch())
    trainer.model.backbone.stem.entry.conv.weight.data[0, 0, 0, 0] = math.nan
    with pytest.raises(Diverged, match="the loss was not finite at step 2"):
        for _ in range(3):
            trainer.step(batch())
        trainer.finish()


def train_one_rank(rank, folder):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for name, speedups in (("reference", REFERENCE), ("tuned", TUNED)):
        trainer = build(speedups)
        trainer.module = torch.nn.parallel.DistributedDataParallel(trainer.module)
        losses = [trainer.step(batch((6, 4) if rank else (0, 0))).item() for _ in range(2)]
        torch.save((losses, flat(trainer.parameters)), f"{folder}/{name}{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_share_their_counts_and_stay_in_step_when_one_has_no_boxes(tmp_path, request):

    code = f"import runpy, sys; runpy.run_path({__file__!r})['train_one_rank'](int(sys.argv[1]), sys.argv[2])"
    ranks = [
        subprocess.Popen([sys.executable, "-c", code, str(rank), tmp_path], cwd=request.config.rootpath)
        for rank in range(2)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()

    # Alone, the empty batch's loss is divided by 1. Here it is divided by half of the other rank's boxes.
    boxes = sum(
        int(label) not in synthetic.SUPPRESS for target in batch((6, 4)).targets for label in target.labels
    )
    alone = build(REFERENCE).step(batch((0, 0))).item()
    for name in ("reference", "tuned"):
        (losses, weights), (_, other_weights) = (
            torch.load(tmp_path / f"{name}{rank}.pt") for rank in range(2)
        )
        assert losses[0] == pytest.approx(alone / (boxes / 2), rel=1e-2)  # all but ddf, which is tiny
        assert weights.equal(other_weights)
