"""Each Triton kernel against the plain PyTorch that it replaces, run in float64.

Without a GPU the kernels run under Triton's interpreter, which must be on before Triton is imported:
`test_under_the_interpreter` starts this file again in a process that has it on.
"""

import copy
import os
from itertools import chain

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import nn

from models.detector.backbone import Stem
from models.detector.boxes import BINS
from models.detector.config import PRESETS, CriterionConfig
from models.detector.criterion import reference
from models.detector.criterion.terms import matching_cost
from models.detector.data.render import render_fused, render_plain
from models.detector.data.transforms import Colour, Plan
from models.detector.decoder import PEAKS, Groups, summarise
from models.detector.deformable import Memory, sample
from models.detector.denoising import all_groups, visibility
from models.detector.ema import ForeachEMA, LoopEMA
from models.detector.encoder import Fusion
from models.detector.layers import ConvNorm, Linear, ResidualNorm, Tap
from models.detector.model import Detector, Predictions
from tests.detector.test_criterion import RULES, make_case, run_tuned

pytest.importorskip("triton")

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
kernel = pytest.mark.interpreted if INTERPRETED else pytest.mark.gpu
TOLERANCES = {torch.float32: 2e-5} | ({} if INTERPRETED else {torch.bfloat16: 5e-3})
dtypes = pytest.mark.parametrize("dtype", TOLERANCES, ids=str)


def test_under_the_interpreter(under_the_interpreter):
    assert under_the_interpreter() == []


@pytest.fixture(autouse=True)
def exact_and_seeded():
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def assert_near(found, wanted, tolerance):
    for index, (value, want) in enumerate(zip(found, wanted, strict=True)):
        assert value.shape == want.shape
        assert (value.double() - want).norm() <= tolerance * want.double().norm(), index


def compare(fused, plain, inputs, tolerance, parameters=((), ())):
    """Outputs, and the gradients of inputs and parameters. Each function returns a tuple."""
    results, incoming = [], None
    for function, extra, exact in zip((fused, plain), parameters, (False, True), strict=True):
        leaves = [(x.double() if exact else x).detach().requires_grad_() for x in inputs]
        outputs = function(*leaves)
        incoming = incoming or [torch.randn_like(output) for output in outputs]
        gradients = [gradient.to(output.dtype) for gradient, output in zip(incoming, outputs, strict=True)]
        results.append([*outputs, *torch.autograd.grad(outputs, [*leaves, *extra], gradients)])
    assert_near(*results, tolerance)


def fused_and_plain(layer):
    for parameter in layer.to(DEVICE).parameters():
        parameter.data += torch.randn_like(parameter) / 3
    plain = copy.deepcopy(layer).double()
    for module in layer.modules():
        module.fused = True
    return layer, plain


def feature_map(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype, memory_format=torch.channels_last)


@kernel
@dtypes
@pytest.mark.parametrize(
    ("activation", "channels", "mean"),
    [("scaled_relu", 8, 1), ("scaled_relu", 96, 0), ("silu", 128, 1), ("none", 64, 30)],
)
def test_batch_norm(activation, channels, mean, dtype, monkeypatch):
    from models.detector.kernels import batch_norm

    if INTERPRETED:  # so that a small map takes a program several tiles
        for name in ("SUMMING", "ACTIVATING", "INPUT_GRADIENT"):
            monkeypatch.setattr(batch_norm, name, batch_norm.Tiling(programs=2, warps=1, depth=4))
    fused, plain = fused_and_plain(ConvNorm(channels, channels, 1, activation))
    # A ReLU's gradient jumps at 0, so no value may lie within rounding of it: these take a few levels.
    x = (
        feature_map(*((2, channels, 9, 11) if INTERPRETED else (5, channels, 61, 97)), dtype=dtype)
        .mul(4)
        .round()
        / 4
        + mean
    )

    def joined(layer):
        # `cat` hands back a slice of its gradient, as it does in the model.
        return lambda x: (torch.cat([layer.normalise(x), x.detach()], 1),)

    parameters = [
        [p for name, p in layer.named_parameters() if name != "conv.weight"] for layer in (fused, plain)
    ]
    compare(joined(fused), joined(plain), [x], TOLERANCES[dtype], parameters)
    assert_near(fused.buffers(), plain.buffers(), 1e-5)
    assert "NormAndActivate" in fused.normalise(x.requires_grad_()).grad_fn.name()


@kernel
@dtypes
def test_pooling_with_ties_and_negative_edges(dtype):
    from models.detector.kernels.pooling import pool_and_join

    x, branch = (feature_map(2, 16, 7, 9, dtype=dtype).round() for _ in range(2))
    compare(
        lambda x, branch: (pool_and_join(x, branch),),
        lambda x, branch: (torch.cat([F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 2, 1), branch], 1),),
        [x, branch],
        TOLERANCES[dtype],
    )


@kernel
def test_the_fused_stem():
    fused, plain = fused_and_plain(Stem(16).to(memory_format=torch.channels_last))
    weights = [[layer.conv.weight for layer in stem.children()] for stem in (fused, plain)]
    images = feature_map(2, 3, 12, 32, dtype=torch.float32)
    compare(lambda x: (fused(x),), lambda x: (plain(x),), [images], 1e-4, weights)


@kernel
@dtypes
def test_deformable_attention(dtype):
    from models.detector.kernels.deformable import fused_sample

    heads, size, points = (2, 12, (1, 3, 2)) if INTERPRETED else (8, 32, (3, 6, 3))
    tokens = torch.randn(2, 8 * 12 + 4 * 6 + 2 * 3, heads * size, device=DEVICE).to(dtype)
    # Offsets this large put many places beyond the maps' edges.
    plan = (3 * torch.randn(2, 11, heads, sum(points), 3, device=DEVICE)).to(dtype)
    boxes = torch.rand(2, 11, 4, device=DEVICE)
    compare(
        lambda tokens, plan: (fused_sample(Memory(tokens, 8, 12), plan, boxes, points),),
        lambda tokens, plan: (sample(Memory(tokens, 8, 12), plan, boxes.double(), points),),
        [tokens, plan],
        TOLERANCES[dtype],
    )


@kernel
@dtypes
@pytest.mark.parametrize("used", [(0, 1, 2), (0, 2), (1,), ()], ids=str)
def test_layers_that_sample_one_memory_share_its_gradient(used, dtype):
    from models.detector.kernels.deformable import fused_sample, linked_memory

    maps = [torch.randn(2, pixels, 16, device=DEVICE).to(dtype) for pixels in (32, 8, 2)]
    plans = torch.randn(3, 2, 3, 2, 4, 3, device=DEVICE).to(dtype)
    boxes = torch.rand(2, 3, 4, device=DEVICE)

    def fused(*maps):
        memory = linked_memory(maps, 4, 8)
        samples = [fused_sample(memory, plan, boxes, (1, 2, 1)) for plan in plans]
        return memory.tokens[:, ::3], *(samples[index] for index in used)

    def plain(*maps):
        memory = Memory(torch.cat(maps, 1), 4, 8)
        samples = [sample(memory, plan.double(), boxes.double(), (1, 2, 1)) for plan in plans]
        return memory.tokens[:, ::3], *(samples[index] for index in used)

    compare(fused, plain, maps, TOLERANCES[dtype])


@kernel
@dtypes
@pytest.mark.parametrize(("slots", "queries"), [(0, 5), (150, 9), (200, 300)][: 2 if INTERPRETED else 3])
def test_attention_in_groups(slots, queries, dtype):
    from models.detector.kernels.attention import fused_attention

    # The last denoising queries are padding, and many see no key in their first tiles.
    slot = torch.arange(slots, device=DEVICE)
    groups = all_groups((slot // 14).where(slot < 140, -1), queries)
    query_key = torch.randn(2, slots + queries, 2, 3, 32, device=DEVICE).to(dtype)
    value = torch.randn(2, slots + queries, 3, 32, device=DEVICE).to(dtype)

    def plain(query_key, value):
        query, key = query_key.transpose(1, 3).unbind(2)
        mixed = F.scaled_dot_product_attention(query, key, value.transpose(1, 2), visibility(groups))
        return (mixed.transpose(1, 2),)

    compare(lambda *x: (fused_attention(*x, groups),), plain, [query_key, value], TOLERANCES[dtype])


@kernel
@dtypes
@pytest.mark.parametrize("channels", [8, 96, 512])
def test_shrinking(channels, dtype):
    from models.detector.kernels.depthwise import fused_shrink

    compare(
        lambda x, weight: (fused_shrink(x, weight),),
        lambda x, weight: (F.conv2d(x, weight, stride=2, padding=1, groups=channels),),
        [feature_map(2, channels, 6, 10, dtype=dtype), feature_map(channels, 1, 3, 3, dtype=dtype)],
        TOLERANCES[dtype],
    )


@kernel
def test_rounding_has_autocasts_bits():
    from models.detector.kernels.sums import fused_round

    x = torch.randn(3, 50, 48, device=DEVICE, requires_grad=True)
    addend = torch.randn_like(x, dtype=torch.float16, requires_grad=True)
    incoming = torch.randn(3, 50, 96, device=DEVICE).half().chunk(2, -1)
    found, wanted = (
        (*outputs, *torch.autograd.grad(outputs, (x, addend), incoming))
        for outputs in (fused_round(x, addend, torch.float16), (x.half(), (x + addend).half()))
    )
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


@kernel
@pytest.mark.parametrize("frozen", [None, "entry.norm", "second.exit.norm"])
def test_the_fused_fusion(frozen):
    """A norm that keeps its statistics runs no kernel, so its result is not in its place in the `cat`."""
    fused, plain = layers = fused_and_plain(Fusion(32).to(memory_format=torch.channels_last))
    for layer in layers if frozen else ():
        layer.get_submodule(frozen).eval()
    weights = [[weight for weight in layer.parameters() if weight.dim() > 1] for layer in layers]
    maps = [feature_map(2, 32, 2 * n, 3 * n, dtype=torch.float32) for n in (1, 2)]
    compare(lambda *x: (fused(*x),), lambda *x: (plain(*x),), maps, 1e-4, weights)


@kernel
@pytest.mark.parametrize("taken_aside", [False, True])
def test_a_pointwise_convolution_reads_a_slice_where_it_lies(taken_aside):
    from models.detector.aside import Aside

    fused, plain = fused_and_plain(ConvNorm(16, 24).conv)
    fused.half()
    plain.weight.data.copy_(fused.weight)
    x = feature_map(2, 48, 5, 7, dtype=torch.float16)[:, 32:].requires_grad_()
    assert fused.is_product(x)
    aside = Aside(x.device)
    with aside.taking([fused.weight]):
        y = aside.convolve(fused, x, as_product=True) if taken_aside else fused(x)
    incoming = torch.randn_like(y)
    dx, d_weight = torch.autograd.grad(y, (x, fused.weight), incoming, allow_unused=True)
    wanted = plain(x.double())
    gradients = torch.autograd.grad(wanted, (x, plain.weight), incoming.double())
    assert_near([y, dx, *aside.collect([d_weight])], [wanted, *gradients], 1e-3)


@kernel
@pytest.mark.parametrize("loss", ["mal", "vfl"])
@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize("counts", [[5, 0, 2], [0, 0], [11]], ids=str)
def test_each_loss_has_its_own_gradient(counts, ties, loss):
    config = CriterionConfig(6, loss, denoising=6, **RULES)
    predictions, targets = make_case(1, counts, 7, ties, config, torch.float32, DEVICE)
    predictions.ordinary.boxes.data[1, :, ::2, 2] *= -1  # refined edges can cross
    exact = Predictions(*(Groups(*(part.double() for part in groups)) for groups in predictions))
    found, wanted = run_tuned(predictions, targets, config), reference.criterion(exact, targets, config)
    assert "_Losses" in found["loss_bbox"].grad_fn.next_functions[0][0].next_functions[0][0].name()

    weights = torch.rand(len(wanted), device=DEVICE)
    results = []
    for losses in (found, wanted):
        values = torch.stack([losses[key] for key in wanted])
        results.append([values, *torch.autograd.grad((values * weights).sum(), list(chain(*predictions)))])
    assert_near(*results, 1e-5)
    torch.testing.assert_close(results[0][0].double(), results[1][0], rtol=1e-5, atol=1e-7)


@kernel
@dtypes
@pytest.mark.parametrize("start", [0, 24])
def test_taps(start, dtype):
    fused, plain = Tap(), Tap()
    fused.fused = True

    def joined(tap):
        return lambda x: (torch.cat(tap(x, start), 1),)

    compare(joined(fused), joined(plain), [feature_map(2, 48, 9, 11, dtype=dtype)], TOLERANCES[dtype])


@kernel
@dtypes
def test_doubling(dtype):
    from models.detector.kernels.routing import double_and_join

    compare(
        lambda small, resident: (double_and_join(small, resident),),
        lambda small, resident: (torch.cat([F.interpolate(small, scale_factor=2.0), resident], 1),),
        [feature_map(2, 96, 3, 5, dtype=dtype), feature_map(2, 96, 6, 10, dtype=dtype)],
        TOLERANCES[dtype],
    )


@kernel
@dtypes
@pytest.mark.parametrize("terms", [1, 2, 3], ids=["alone", "sum", "gated"])
def test_layer_norm(terms, dtype, monkeypatch):
    from models.detector.kernels import layer_norm

    monkeypatch.setattr(layer_norm, "PARTS", 3)
    width = 24 if INTERPRETED else 256
    fused, plain = fused_and_plain(ResidualNorm(width))
    inputs = [torch.randn(3, 7, n * width, device=DEVICE).to(dtype) + 1 for n in (1, 1, 2)][:terms]
    parameters = [list(layer.parameters()) for layer in (fused, plain)]
    compare(lambda *x: (fused(*x),), lambda *x: (plain(*x),), inputs, TOLERANCES[dtype], parameters)


@kernel
@pytest.mark.parametrize("outputs", [1, 132, 256])
def test_bias_gradients(outputs, monkeypatch):
    from models.detector.kernels import bias

    monkeypatch.setattr(bias, "PARTS", 2)
    fused, plain = fused_and_plain(Linear(8, outputs))
    parameters = [list(layer.parameters()) for layer in (fused, plain)]
    compare(
        lambda x: (fused(x),), lambda x: (plain(x),), [torch.randn(3, 70, 8, device=DEVICE)], 2e-5, parameters
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("part", ["maps", "decoder"])
def test_in_16_bits_the_kernels_are_as_near_to_fp32_as_autocast(part, dtype):
    """Without the choice of queries between the two parts, which rounding can change."""
    config = PRESETS["small"]
    model = Detector(config).to(DEVICE, memory_format=torch.channels_last)
    for parameter in model.parameters():
        parameter.data += 0.02 * torch.randn_like(parameter) * parameter.requires_grad
    images = feature_map(4, 3, 128, 128, dtype=torch.float32)
    maps = [feature_map(4, config.width, n, n, dtype=dtype).float().requires_grad_() for n in (16, 8, 4)]
    queries, boxes = torch.randn(4, 140, config.width, device=DEVICE), torch.rand(4, 140, 4, device=DEVICE)
    groups = all_groups(torch.arange(40, device=DEVICE) // 8, 100)

    def outputs_and_gradients(fused, precision):
        model.fuse(fused)
        with torch.autocast(DEVICE, dtype, enabled=precision != torch.float32):
            if part == "maps":
                outputs = model.encoder(model.backbone(images))
                leaves = [*model.backbone.parameters(), *model.encoder.parameters()]
            else:
                outputs = model.decoder(
                    queries, boxes, model._flatten([x.to(precision) for x in maps]), groups
                )
                leaves = [*maps, *(weight for weight in model.decoder.parameters() if weight.requires_grad)]
        torch.manual_seed(1)
        loss = sum((output * torch.randn(output.shape, device=DEVICE)).sum() for output in outputs)
        gradients = torch.autograd.grad(loss / 1000, leaves)
        return [torch.cat([x.float().flatten() for x in each]) for each in (outputs, gradients)]

    results = (outputs_and_gradients(*way) for way in ((False, torch.float32), (False, dtype), (True, dtype)))
    for exact, autocast, found in zip(*results, strict=True):
        error, allowed = (((x - exact).norm() / exact.norm()).item() for x in (found, autocast))
        print(f"{error:.2%} from fp32, and autocast {allowed:.2%}")
        assert error < 1.25 * allowed


@kernel
def test_matching_costs_have_the_same_bits():
    from models.detector.kernels.cost import fused_costs

    logits, boxes = 8 * torch.randn(2, 2, 150, 7), torch.rand(2, 2, 150, 4) - 0.1
    logits[0, 0, 0], boxes[0, 1, 1], boxes[1, 1, 2] = torch.nan, torch.nan, torch.inf
    labels, targets, counts = torch.randint(7, (2, 5)), torch.rand(2, 5, 4), torch.tensor([5, 2])
    found = fused_costs(*(part.to(DEVICE) for part in (logits, boxes, labels, targets, counts))).cpu()
    for image, count in enumerate(counts):
        scores = logits[:, image].mT[:, labels[image, :count]]
        wanted = matching_cost(scores, boxes[:, image, None], targets[image, :count, None])
        assert found[:, image, :count].equal(wanted)


@kernel
def test_edge_summaries():
    from models.detector.kernels.distribution import fused_summarise

    edges, offsets = 3 * torch.randn(2, 5, 4, BINS, device=DEVICE), torch.randn(BINS, device=DEVICE)
    compare(
        lambda x: fused_summarise(x, offsets, PEAKS), lambda x: summarise(x, offsets.double()), [edges], 2e-5
    )


@kernel
@pytest.mark.parametrize("levels", [1, 3, 1 << 20], ids=["all equal", "many ties", "no ties"])
def test_assignments_are_scipys(levels):
    from models.detector.kernels.assignment import solve

    groups, capacity, queries = (1, 11, 7) if INTERPRETED else (3, 400, 300)
    counts = torch.tensor([0, 1, queries // 2, queries - 1, queries, queries + 1, capacity])
    cost = torch.randint(levels, (groups, len(counts), capacity, queries)) / 10 - 5
    found = solve(cost.to(DEVICE), counts.to(DEVICE)).cpu().numpy()
    for group, image in np.ndindex(found.shape[:2]):
        rows, columns = linear_sum_assignment(cost[group, image, : counts[image]])
        wanted = np.full(queries, -1)
        wanted[columns] = rows
        assert found[group, image].tolist() == wanted.tolist()


@kernel
@pytest.mark.parametrize("side", [20, 37] if INTERPRETED else [37, 512])
def test_render(side):
    height, width = (45, 61) if INTERPRETED else (1203, 1601)
    blocks = torch.randint(200, (3, height // 9 + 1, width // 9 + 1)).repeat_interleave(9, 1)
    image = blocks.repeat_interleave(9, 2)[:, :height, :width] + torch.randint(56, (3, height, width))
    image = image.to(torch.uint8)
    interleaved = image.permute(1, 2, 0).contiguous().permute(2, 0, 1)  # as from the fallback to Pillow
    cases = [
        (image, Plan(0, 0, width, height, False, Colour())),
        (
            interleaved,
            Plan(-width, -17, 3 * width, 2 * height, True, Colour(1.1, 0.7, 1.4, -0.05, 1, (2, 0, 1))),
        ),
        (image[:, 3:, :-2], Plan(30, 9, 11, 13, True, Colour(0.9, 1, 0.6, 0.04, 1.4))),
        (image, Plan(width + 5, 0, 20, 20, False, Colour(late_contrast=0.5))),
    ]
    images, plans = zip(*cases, strict=True)
    found = render_fused([each.to(DEVICE) for each in images], plans, side).cpu()
    gap = (found.int() - render_plain(images, plans, side)).abs()
    assert gap.max() <= 1 and gap.float().mean() < 0.01
    assert found[0].any() and not found[3].any()


@kernel
@pytest.mark.parametrize("shares_are_tensors", [False, True])
def test_averaging_has_the_loops_bits(shares_are_tensors):
    model = nn.Sequential(nn.Conv2d(3, 7, 3), nn.BatchNorm2d(7), nn.Linear(33, 65))
    model.to(DEVICE, memory_format=torch.channels_last)
    loop, fused = LoopEMA(model), ForeachEMA(model)
    for weight in model.parameters():
        nn.init.normal_(weight)
    shares = torch.tensor([0.9, 0.1], device=DEVICE) if shares_are_tensors else (0.9, 0.1)
    for ema in (loop, fused):
        ema.blend(model, *shares)
    assert fused._plan.packs[0].pieces is not None
    torch.testing.assert_close(fused.module.state_dict(), loop.module.state_dict(), rtol=0, atol=0)
