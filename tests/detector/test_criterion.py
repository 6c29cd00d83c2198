import json
import math
from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from models.detector.boxes import BINS
from models.detector.config import CriterionConfig
from models.detector.criterion import reference, terms, tuned
from models.detector.data.batch import Target
from models.detector.decoder import Groups
from models.detector.model import Predictions
from models.detector.targets import bucket, pad_targets

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
RULES = {"suppress": {4: [0, 1], 5: [2]}, "ignore_tags": {"seen": [1, 3]}}


def run_tuned(predictions, targets, config, capacity=None):
    padded = pad_targets(targets, config, capacity).to(predictions.ordinary.boxes.device)
    return tuned.criterion(predictions, padded, config)


both = pytest.mark.parametrize("criterion", [reference.criterion, run_tuned], ids=["reference", "tuned"])


@both
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("loss", ["mal", "vfl"])
@pytest.mark.parametrize("case", ["ordinary", "crowded"])
def test_the_authors_losses(real_data, case, loss, device, criterion):
    arrays = {k: torch.from_numpy(v) for k, v in np.load(real_data / "criterion" / f"{case}.npz").items()}
    counts = arrays["counts"].tolist()
    targets = list(map(Target, arrays["target_labels"].split(counts), arrays["target_boxes"].split(counts)))

    def groups(prefix, extras):
        logits, boxes = (
            torch.cat([arrays[prefix + kind], *(arrays[f"{prefix}{extra}_{kind}"][None] for extra in extras)])
            for kind in ("logits", "boxes")
        )
        edges = arrays[prefix + "corners"].unflatten(-1, (4, BINS))
        return Groups(logits.to(device), boxes.to(device), edges.to(device))

    config = CriterionConfig(5, loss, denoising=int(arrays["dn_groups"]) * max(counts))
    found = criterion(Predictions(groups("", ["pre", "enc"]), groups("dn_", ["pre"])), targets, config)
    expected = json.loads((real_data / "criterion" / "expected.json").read_text())[case][loss]
    assert {key: value.item() for key, value in found.items()} == pytest.approx(expected, abs=1e-5, rel=0)


def make_case(seed, counts, queries, ties, config, dtype=torch.float64, device="cpu", layers=3):
    """With `ties`, values come from a short list, so queries, targets and costs repeat exactly."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return (
            torch.randint(2, shape, generator=generator) / 2
            if ties
            else torch.rand(shape, generator=generator)
        )

    def boxes(*shape):
        return torch.cat([0.25 + draw(*shape, 2) / 2, 0.125 + draw(*shape, 2) / 2], -1)

    targets = [
        Target(
            torch.randint(6, (count,), generator=generator),
            boxes(count),
            [{"seen": 0}, {"seen": 1}, {}][i % 3],
        )
        for i, count in enumerate(counts, seed)
    ]

    def groups(count, width):
        edges = 2 * torch.randn(layers, len(counts), width, 4, BINS, generator=generator)
        parts = 6 * draw(count, len(counts), width, 6) - 4, boxes(count, len(counts), width), edges
        return Groups(*(part.to(device, dtype).requires_grad_() for part in parts))

    slots = len(pad_targets(targets, config).slot_groups)
    return Predictions(groups(layers + 2, queries), groups(layers + 1, slots)), targets


def with_more_slots(predictions, slots):
    """What the model says in the padding is arbitrary, and must not count."""

    def widened(part):
        filler = part.new_full((*part.shape[:2], slots - part.shape[2], *part.shape[3:]), 0.4)
        return torch.cat([part, filler], 2)

    return predictions._replace(denoising=Groups(*map(widened, predictions.denoising)))


def as_dict(matching):
    return {
        (image, query): int(matching[image, query]) for image, query in (matching >= 0).nonzero().tolist()
    }


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-6), (torch.float32, 1e-5)])
@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(
    seed=st.integers(0, 10_000),
    counts=st.lists(st.integers(0, 12), min_size=1, max_size=3),
    queries=st.integers(1, 16),
    ties=st.booleans(),
    loss=st.sampled_from(["mal", "vfl"]),
    padded=st.booleans(),
)
@example(seed=0, counts=[0, 0], queries=5, ties=False, loss="mal", padded=True)
@example(seed=0, counts=[0, 0], queries=5, ties=False, loss="vfl", padded=False)
@example(seed=1, counts=[45, 0, 3], queries=4, ties=True, loss="mal", padded=True)
@example(seed=2, counts=[12, 12], queries=16, ties=True, loss="vfl", padded=False)
def test_tuned_equals_the_reference(device, dtype, tolerance, seed, counts, queries, ties, loss, padded):
    config = CriterionConfig(6, loss, denoising=10, **RULES)
    predictions, targets = make_case(seed, counts, queries, ties, config, dtype, device)
    logits, boxes, _ = ordinary = predictions.ordinary
    stacked = pad_targets(targets, config, bucket(max(counts)) if padded else None).to(torch.device(device))

    images = [reference.apply_rules(target, config, boxes) for target in targets]
    matchings = [reference.match(*group, images) for group in zip(logits, boxes, strict=True)]
    own = tuned.match(ordinary, stacked)
    assert list(map(as_dict, own.cpu())) == matchings
    assert as_dict(tuned.unite(own, stacked.labels.shape[1]).cpu()) == reference.unite(matchings)
    for index, pays in enumerate(
        tuned.pays_background(boxes, own, stacked._replace(regions=stacked.regions.to(dtype)))
    ):
        pairs = reference.as_pairs(matchings[index], images)
        assert pays.equal(
            reference.pays_background(logits[index], boxes[index], pairs, images, denoising=False)
        )

    expected = reference.criterion(predictions, targets, config)
    found = tuned.criterion(with_more_slots(predictions, len(stacked.slot_groups)), stacked, config)
    assert found.keys() == expected.keys()
    leaves = list(chain(*predictions))
    values, wanted = (
        [torch.stack([losses[key] for key in expected]), *torch.autograd.grad(terms.total(losses), leaves)]
        for losses in (found, expected)
    )
    for value, want in zip(values, wanted, strict=True):
        if dtype == torch.float64:
            torch.testing.assert_close(value, want, rtol=tolerance, atol=1e-14)
        assert (value - want).norm() <= tolerance * want.norm()


def test_the_union_takes_the_commonest_target_and_then_the_lowest():
    own = torch.tensor([[3, 2, -1, -1], [1, 0, -1, -1], [3, 2, 4, -1], [-1, 0, -1, -1], [0, 1, -1, -1]])[
        :, None
    ]
    assert tuned.unite(own, 5).tolist() == [[3, 0, 4, -1]]
    assert reference.unite(list(map(as_dict, own))) == {(0, 0): 3, (0, 1): 0, (0, 2): 4}


@both
@pytest.mark.parametrize("tags", [{}, {"seen": 1}, {"seen": 0}])
def test_the_rules_switch_off_these_terms_and_no_others(criterion, tags):
    config = CriterionConfig(6, denoising=1, **RULES)
    # A target of class 3 inside a region of class 4, and a region of class 5 far from every query.
    boxes = torch.tensor([[0.2, 0.2, 0.1, 0.1], [0.25, 0.25, 0.5, 0.5], [0.9, 0.9, 0.1, 0.1]])
    targets = [Target(torch.tensor([3, 4, 5]), boxes, tags)]
    # The target's own query, one 75% inside the region, one exactly half inside, and one outside.
    queries = torch.tensor(
        [[0.2, 0.2, 0.1, 0.1], [0.4375, 0.25, 0.25, 0.25], [0.5, 0.25, 0.25, 0.25], [0.7] * 2 + [0.1] * 2]
    )

    def groups(count, boxes):
        logits = torch.zeros(count, 1, len(boxes), 6, requires_grad=True)
        return Groups(logits, boxes.expand(count, 1, -1, -1), torch.zeros(2, 1, len(boxes), 4, BINS))

    predictions = Predictions(groups(4, queries), groups(3, queries[:2]))
    terms.total(criterion(predictions, targets, config)).backward()

    free, free_noised = torch.zeros(4, 6, dtype=torch.bool), torch.zeros(2, 6, dtype=torch.bool)
    free[1, [0, 1, 2]] = True
    if tags == {"seen": 0}:
        free[:, [1, 3]] = free_noised[:, [1, 3]] = True
        free[0, 3] = free_noised[0, 3] = False
    assert ((predictions.ordinary.logits.grad == 0) == free).all()
    assert ((predictions.denoising.logits.grad == 0) == free_noised).all()


@both
def test_a_batch_with_no_boxes_has_the_usual_keys(criterion):
    config = CriterionConfig(6, denoising=10)
    usual, empty = (criterion(*make_case(0, counts, 8, False, config), config) for counts in ([3, 1], [0, 0]))
    assert empty.keys() == usual.keys()
    assert all(value.isfinite() for value in empty.values()) and empty["loss_mal"] > 0 == empty["loss_bbox"]


@both
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("field", Groups._fields)
def test_nan_predictions_give_a_nan_loss_and_never_zero(criterion, field, device):
    config = CriterionConfig(6, denoising=10)
    predictions, targets = make_case(0, [3, 1], 8, False, config, torch.float32, device)
    getattr(predictions.ordinary, field).data.fill_(math.nan)
    assert terms.total(criterion(predictions, targets, config)).isnan()


@pytest.mark.parametrize(("boxes", "capacity"), [(0, 25), (25, 25), (26, 50), (101, 200), (900, 1600)])
def test_padding_drops_no_box(boxes, capacity):
    target = Target(torch.arange(boxes) % 80, torch.rand(boxes, 4))
    padded = pad_targets([target], CriterionConfig(), bucket(boxes))
    assert padded.labels.shape == (1, capacity) and padded.boxes[0, :boxes].equal(target.boxes)
    assert set(padded.slot_targets[0].tolist()) - {-1} == set(range(boxes))


def test_classes_out_of_range_are_named():
    with pytest.raises(ValueError, match="a box has class 80, but classes are 0 to 79"):
        pad_targets([Target(torch.tensor([80]), torch.rand(1, 4))], CriterionConfig())
    with pytest.raises(ValueError, match="suppress names class 9"):
        CriterionConfig(5, suppress={1: [9]})
