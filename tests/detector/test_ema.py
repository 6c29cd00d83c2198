import copy
import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

from models.detector.ema import ForeachEMA, LoopEMA, StaticEMA

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
both = pytest.mark.parametrize("kind", [LoopEMA, ForeachEMA])
IN_PLACE = ("nothing", "the model loaded", "the average loaded", "a new decay")


def network():
    return nn.Sequential(nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.Sequential(nn.Linear(33, 65)))


@torch.no_grad()
def train(model):
    for value in model.state_dict().values():
        value += torch.randn_like(value) if value.is_floating_point() else 1


def assert_same_bits(first, second):
    torch.testing.assert_close(first.module.state_dict(), second.module.state_dict(), rtol=0, atol=0)


def replace_a_layer(model, _):
    model[2][0] = nn.Linear(33, 65, device=model[0].weight.device)


def load(module, assign):
    state = copy.deepcopy(module.state_dict())
    for value in state.values():
        if isinstance(value, torch.Tensor):
            value += 1
    module.load_state_dict(state, assign=assign)


CHANGES = {
    "nothing": lambda model, averages: None,
    "to float64": lambda model, averages: [module.double() for module in (model, *averages)],
    "to the CPU": lambda model, averages: [module.cpu() for module in (model, *averages)],
    "the average there and back": lambda model, averages: [ema.double().float() for ema in averages],
    "the model to bf16": lambda model, averages: model.bfloat16(),
    "the model to channels-last": lambda model, averages: model.to(memory_format=torch.channels_last),
    "the model loaded": lambda model, averages: load(model, assign=False),
    "the model assigned": lambda model, averages: load(model, assign=True),
    "the average loaded": lambda model, averages: [load(ema, assign=False) for ema in averages],
    "the average assigned": lambda model, averages: [load(ema, assign=True) for ema in averages],
    "a new layer": replace_a_layer,
    "a new decay": lambda model, averages: [setattr(ema, "decay", 0.3) for ema in averages],
}


def assert_follows_the_loop(kind, change, device, steps):
    torch.manual_seed(0)
    model = network().to(device)
    averages = LoopEMA(model, ramp=3), kind(model, ramp=3)
    for step in range(steps):
        if step == 3:
            CHANGES[change](model, averages)
        train(model)
        for ema in averages:
            ema.update(model)
        assert_same_bits(*averages)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", CHANGES)
def test_foreach_has_the_loops_bits_through_any_change(change, device):
    assert_follows_the_loop(ForeachEMA, change, device, steps=6)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("change", IN_PLACE)
def test_static_has_the_loops_bits_through_writes_in_place(change, device):
    assert_follows_the_loop(StaticEMA, change, device, steps=20)


def move_one_weight(model, _):
    model[0].weight.data = model[0].weight.data.clone()


MOVES = {name: change for name, change in CHANGES.items() if name not in (*IN_PLACE, "to the CPU")}


@pytest.mark.parametrize("change", [*MOVES.values(), move_one_weight], ids=[*MOVES, "one weight"])
def test_static_refuses_to_save_after_any_move_and_to_go_on_for_long(change):
    model = network()
    ema = StaticEMA(model)
    ema.update(model)
    change(model, [ema])
    with pytest.raises(RuntimeError, match="moved or replaced"):
        ema.state_dict()
    with pytest.raises(RuntimeError, match="moved or replaced"):
        for _ in range(16):
            ema.update(model)


def test_another_model_is_followed_and_a_copy_is_independent():
    first, second = network(), network()
    loop, foreach = LoopEMA(first, ramp=3), ForeachEMA(first, ramp=3)
    for model in (first, second, first, second):
        train(model)
        loop.update(model)
        foreach.update(model)
    twin = copy.deepcopy(foreach)
    twin.update(first)
    assert_same_bits(loop, foreach)
    loop.update(first)
    assert_same_bits(loop, twin)


def test_the_lists_are_built_once():
    model = network()
    ema = ForeachEMA(model)
    ema.update(model)
    model.state_dict = None
    ema.update(model)
    assert ema.updates == 2


@both
def test_the_decay_ramps_and_buffers_follow(kind):
    model = nn.BatchNorm1d(1).double()
    ema, expected = kind(model), 0
    for updates, decay in enumerate([0.9999, 0.9999, 0.5], 1):
        model.running_mean += 1
        model.num_batches_tracked += 5
        ema.decay = decay
        ema.update(model)
        kept = decay * (1 - math.exp(-updates / 1000))
        expected = kept * expected + (1 - kept) * updates
        assert ema.module.running_mean.item() == pytest.approx(expected, rel=1e-12)
        assert ema.module.num_batches_tracked == 5 * updates

    resumed = kind(model)
    resumed.load_state_dict(ema.state_dict())
    assert resumed.updates == 3


@both
def test_tied_weights_move_once(kind):
    model = nn.Sequential(nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False))
    model[1].weight = nn.init.zeros_(model[0].weight)
    ema = kind(model)
    nn.init.ones_(model[0].weight)
    ema.blend(model, 0.75, 0.25)
    assert ema.module[1].weight.item() == 0.25


@both
def test_wrappers_are_seen_through(kind):
    model = network()
    plain = LoopEMA(model)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        ema = kind(wrapped)
        model[2] = torch.compile(model[2], backend="eager")
        train(model)
        ema.update(wrapped)
    finally:
        dist.destroy_process_group()
    plain.update(model)
    assert_same_bits(plain, ema)
    assert ema.module[1].num_batches_tracked == 1


@both
def test_mismatched_keys_and_shapes_are_errors(kind):
    model = network()
    ema = kind(model)
    ema.update(model)
    model[0].register_buffer("extra", torch.zeros(1))
    with pytest.raises(ValueError, match=r"only the model has 0\.extra"):
        ema.update(model)
    with pytest.raises(ValueError, match=r"only the average has 2\.0\.bias"):
        ema.update(network()[:2])
    model = network()
    model[2][0] = nn.Linear(1, 65)
    with pytest.raises(ValueError, match=r"2\.0\.weight is \(65, 1\) in the model"):
        ema.update(model)
