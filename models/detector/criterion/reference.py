"""The criterion as plain loops over groups and images, with SciPy's assignment."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from models.detector.boxes import iou_and_giou, mostly_inside
from models.detector.config import CriterionConfig
from models.detector.criterion import terms
from models.detector.data.batch import Target
from models.detector.decoder import Groups
from models.detector.model import Predictions

Matching = dict[tuple[int, int], int]
"""From (image, query) to the number of a target in that image."""


class Image(NamedTuple):
    """One image's targets, once the rules for partly labelled data are applied."""

    labels: Tensor
    boxes: Tensor
    regions: Tensor
    suppressed: list[int]
    ignored: list[int]


class Pairs(NamedTuple):
    """A matching as tensors, one row a pair."""

    images: Tensor
    queries: Tensor
    labels: Tensor
    boxes: Tensor


def apply_rules(target: Target, config: CriterionConfig, like: Tensor) -> Image:
    labels = target.labels.tolist()
    is_region = torch.tensor([label in config.suppress for label in labels], dtype=torch.bool)
    unlabelled = [classes for tag, classes in config.ignore_tags.items() if target.tags.get(tag) == 0]
    return Image(
        labels=target.labels[~is_region].to(like.device),
        boxes=target.boxes[~is_region].to(like),
        regions=target.boxes[is_region].to(like),
        suppressed=[c for label in labels for c in config.suppress.get(label, ())],
        ignored=[c for classes in unlabelled for c in classes],
    )


@torch.no_grad()
def match(logits: Tensor, boxes: Tensor, images: Sequence[Image]) -> Matching:
    """For one group, the pairing of queries and targets with the least total cost."""
    matching = {}
    for index, image in enumerate(images):
        cost = terms.matching_cost(logits[index].T[image.labels], boxes[index], image.boxes[:, None])
        for target, query in zip(*linear_sum_assignment(cost.cpu().numpy()), strict=True):
            matching[index, int(query)] = int(target)
    return matching


def unite(matchings: Sequence[Matching]) -> Matching:
    """Every query that any group matched, with the target it got most often, or the lowest of those."""
    votes: dict[tuple[int, int], Counter[int]] = defaultdict(Counter)
    for matching in matchings:
        for query, target in matching.items():
            votes[query][target] += 1
    return {query: max(sorted(tally), key=tally.__getitem__) for query, tally in votes.items()}


def denoising_matching(images: Sequence[Image], repeats: int) -> Matching:
    most = max(len(image.labels) for image in images)
    return {
        (index, repeat * 2 * most + target): target
        for index, image in enumerate(images)
        for repeat in range(repeats)
        for target in range(len(image.labels))
    }


def as_pairs(matching: Matching, images: Sequence[Image]) -> Pairs:
    labels = torch.cat([image.labels for image in images])
    boxes = torch.cat([image.boxes for image in images])
    starts = [0]
    for image in images:
        starts.append(starts[-1] + len(image.labels))
    rows = [(index, query, starts[index] + target) for (index, query), target in matching.items()]
    indices, queries, targets = torch.tensor(rows, dtype=torch.long, device=labels.device).view(-1, 3).T
    return Pairs(indices, queries, labels[targets], boxes[targets])


@torch.no_grad()
def pays_background(
    logits: Tensor, boxes: Tensor, own: Pairs, images: Sequence[Image], *, denoising: bool
) -> Tensor:
    """[batch, queries, classes]: False where a rule says that the labels may be missing."""
    pays = torch.ones_like(logits, dtype=torch.bool)
    unmatched = torch.ones_like(logits[..., 0], dtype=torch.bool)
    unmatched[own.images, own.queries] = False
    for index, image in enumerate(images):
        if image.ignored:
            pays[index, :, image.ignored] = False
        if image.suppressed and not denoising:
            inside = mostly_inside(boxes[index, :, None], image.regions).any(1)
            pays[index, :, image.suppressed] &= ~(inside & unmatched[index])[:, None]
    return pays


def class_loss(logits: Tensor, boxes: Tensor, own: Pairs, pays: Tensor, loss: str) -> Tensor:
    iou, _ = iou_and_giou(boxes.detach()[own.images, own.queries], own.boxes)
    target, weight = torch.zeros_like(logits), terms.background_weight(logits, loss) * pays
    matched = own.images, own.queries, own.labels
    target[matched], weight[matched] = terms.matched_target_and_weight(iou, loss)
    return F.binary_cross_entropy_with_logits(logits, target, weight, reduction="sum")


def distillation_loss(groups: Groups, layer: int, union: Pairs, iou: Tensor, balance: float) -> Tensor:
    """`balance` is the share of the matched queries' mean; the other queries' mean has the rest."""
    last = len(groups.edges) - 1
    weight = groups.logits[last].detach().sigmoid().amax(-1)
    weight[union.images, union.queries] = iou
    matched = torch.zeros_like(weight, dtype=torch.bool)
    matched[union.images, union.queries] = True
    loss = weight * terms.divergence(groups.edges[layer], groups.edges[last])
    inside, outside = (part.sum() / max(len(part), 1) for part in (loss[matched], loss[~matched]))
    return balance * inside + (1 - balance) * outside


def criterion(
    predictions: Predictions, targets: Sequence[Target], config: CriterionConfig
) -> dict[str, Tensor]:
    """The weighted losses, by the keys that D-FINE's authors use."""
    ordinary, noised = predictions
    layers, batch, queries = ordinary.edges.shape[:3]
    images = [apply_rules(target, config, ordinary.boxes) for target in targets]
    matchings = [match(*group, images) for group in zip(ordinary.logits, ordinary.boxes, strict=True)]
    united = unite(matchings)

    counts = [len(image.labels) for image in images]
    box_count, union_count = terms.average_over_ranks(ordinary.boxes.new_tensor([sum(counts), len(united)]))
    repeats = max(1, config.denoising // max(*counts, 1))
    matched_root, other_root = math.sqrt(len(united)), math.sqrt(batch * queries - len(united))
    balance = matched_root / (matched_root + other_root)

    losses: dict[str, Tensor] = {}
    for groups, denoising in ((ordinary, False), (noised, True)):
        union = as_pairs(denoising_matching(images, repeats) if denoising else united, images)
        per_box = box_count * repeats if denoising else box_count
        per_pair = per_box if denoising else union_count
        reference = groups.boxes[layers].detach()[union.images, union.queries]

        for index, suffix in enumerate(terms.group_suffixes(layers, denoising)):
            logits, boxes = groups.logits[index], groups.boxes[index]
            own = union if denoising else as_pairs(matchings[index], images)
            pays = pays_background(logits, boxes, own, images, denoising=denoising)
            paired = boxes[union.images, union.queries]
            iou, giou = iou_and_giou(paired, union.boxes)
            found = {
                config.loss: class_loss(logits, boxes, own, pays, config.loss) / per_box,
                "bbox": (paired - union.boxes).abs().sum() / per_pair,
                "giou": (1 - giou).sum() / per_pair,
            }
            if index < layers:
                edges = groups.edges[index][union.images, union.queries]
                found["fgl"] = (
                    iou.detach() * terms.edge_loss(edges, reference, union.boxes)
                ).sum() / per_pair
            if index < layers - 1:
                found["ddf"] = distillation_loss(groups, index, union, iou.detach(), balance)
            losses |= {f"loss_{name}{suffix}": terms.WEIGHTS[name] * value for name, value in found.items()}
    return losses
