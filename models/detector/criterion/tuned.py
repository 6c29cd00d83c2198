"""The criterion on padded targets and stacked groups: fixed shapes, and nothing that waits for a GPU.

A matching here is a tensor that holds each query's target, or -1.
"""

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from models.detector import kernels
from models.detector.boxes import iou_and_giou, mostly_inside
from models.detector.config import CriterionConfig
from models.detector.criterion import terms
from models.detector.decoder import Groups
from models.detector.model import Predictions
from models.detector.pairing import Pairing
from models.detector.targets import PaddedTargets


def assign(cost: Tensor, counts: Tensor) -> Tensor:
    """Solve `cost[group, image, :counts[image]]`, each [targets, queries], exactly as SciPy does."""
    if kernels.available(cost):
        from models.detector.kernels.assignment import solve

        return solve(cost, counts)
    groups, batch, _, queries = cost.shape
    matching = torch.full((groups, batch, queries), -1)
    costs, found = cost.cpu().numpy(), matching.numpy()
    for image, count in enumerate(counts.tolist()):
        for group in range(groups):
            rows, columns = linear_sum_assignment(costs[group, image, :count])
            found[group, image, columns] = rows
    return matching.to(cost.device)


@torch.no_grad()
def match(groups: Groups, targets: PaddedTargets) -> Tensor:
    if kernels.available(groups.logits):
        from models.detector.kernels.cost import fused_costs

        cost = fused_costs(groups.logits, groups.boxes, targets.labels, targets.boxes, targets.counts)
    else:
        logits = groups.logits.transpose(2, 3)[:, _image_numbers(targets.labels), targets.labels]
        cost = terms.matching_cost(logits, groups.boxes[:, :, None], targets.boxes[:, :, None])
    return assign(cost, targets.counts)


def unite(matchings: Tensor, capacity: int) -> Tensor:
    votes = (matchings[:, None] == matchings).sum(0)
    # One more vote outweighs any difference in the targets' numbers.
    rank = (votes * capacity - matchings) * (matchings >= 0)
    return matchings.gather(0, rank.argmax(0, keepdim=True))[0]


@torch.no_grad()
def pays_background(boxes: Tensor, own: Tensor, targets: PaddedTargets) -> Tensor:
    """For the ordinary groups, [groups, batch, queries, classes]."""
    inside = mostly_inside(boxes[:, :, None], targets.regions[:, :, None]).any(2)
    return ~((inside & (own < 0))[..., None] & targets.suppressed[:, None] | targets.ignored[:, None])


def _image_numbers(like: Tensor) -> Tensor:
    return torch.arange(len(like), device=like.device)[:, None]


def _class_losses(groups: Groups, pairing: Pairing, targets: PaddedTargets, loss: str) -> Tensor:
    matched = pairing.own >= 0
    owners = _image_numbers(targets.labels), pairing.own.clamp(min=0)
    labels = targets.labels[owners][..., None]
    iou, _ = iou_and_giou(groups.boxes.detach(), targets.boxes[owners])
    target, weight = terms.matched_target_and_weight(iou, loss)
    logits = groups.logits.gather(-1, labels)[..., 0]
    foreground = F.binary_cross_entropy_with_logits(logits, target, weight * matched, reduction="none")

    weights = terms.background_weight(groups.logits, loss).mul_(pairing.pays)
    weights.scatter_(-1, labels, weights.gather(-1, labels) * ~matched[..., None])
    return (F.softplus(groups.logits) * weights).sum((1, 2, 3)) + foreground.sum((1, 2))


def _pick(stacked: Tensor, queries: Tensor) -> Tensor:
    """`stacked[:, image, queries[image]]`, by a gather, whose backward pass needs no sort."""
    trailing = stacked.shape[3:]
    index = queries.view(*queries.shape, *(1 for _ in trailing))
    return stacked.gather(2, index.expand(len(stacked), -1, -1, *trailing))


def _plain_losses(
    groups: Groups, pairing: Pairing, targets: PaddedTargets, ddf_weights: tuple[Tensor, Tensor], loss: str
) -> tuple[Tensor, ...]:
    layers = len(groups.edges)
    # Few queries have a target, so those come first and the rest are left out of the pair losses.
    owners, queries = (part[:, : pairing.most_pairs] for part in pairing.union.sort(descending=True))
    paired = owners >= 0
    target_boxes = targets.boxes[_image_numbers(owners), owners.clamp(min=0)]
    boxes = _pick(groups.boxes, queries)
    iou, giou = iou_and_giou(boxes, target_boxes)
    iou = iou.detach()[:layers] * paired
    edge_losses = terms.edge_loss(_pick(groups.edges, queries), boxes[layers].detach(), target_boxes)
    share = paired / pairing.per_pair

    matched_share, confidences = ddf_weights
    weights = confidences.repeat(layers - 1, 1, 1)
    weights.scatter_add_(2, queries.expand_as(iou[:-1]), iou[:-1] * matched_share)
    return (
        _class_losses(groups, pairing, targets, loss) / pairing.per_box,
        ((boxes - target_boxes).abs().sum(-1) * share).sum((1, 2)),
        ((1 - giou) * share).sum((1, 2)),
        (edge_losses * (iou * share)).sum((1, 2)),
        (terms.divergence(groups.edges[:-1], groups.edges[-1]) * weights).sum((1, 2)),
    )


def _ddf_weights(groups: Groups, pairing: Pairing, balance: Tensor) -> tuple[Tensor, Tensor]:
    """What a matched query's IoU is multiplied by, and the weight of each other query."""
    matched = pairing.union >= 0
    others = ~matched & pairing.exists
    confidence = groups.logits[len(groups.edges) - 1].detach().amax(-1).sigmoid()
    others_share = (1 - balance) / others.sum().clamp(min=1)
    return balance / matched.sum().clamp(min=1), confidence * others * others_share


def _losses(
    groups: Groups, pairing: Pairing, targets: PaddedTargets, balance: Tensor, loss: str
) -> dict[str, Tensor]:
    """Each kind of loss, unweighted, with one value for each of the first groups that have it."""
    ddf_weights = _ddf_weights(groups, pairing, balance)
    if kernels.available(groups.logits) and all(part.dtype == torch.float32 for part in groups):
        from models.detector.kernels.losses import fused_losses

        values = fused_losses(groups, pairing, (targets.labels, targets.boxes), ddf_weights, loss)
    else:
        values = _plain_losses(groups, pairing, targets, ddf_weights, loss)
    return dict(zip((loss, "bbox", "giou", "fgl", "ddf"), values, strict=True))


def criterion(predictions: Predictions, targets: PaddedTargets, config: CriterionConfig) -> dict[str, Tensor]:
    """The weighted losses, as `reference.criterion` gives them."""
    ordinary, noised = predictions
    layers, batch, queries = ordinary.edges.shape[:3]
    capacity = targets.labels.shape[1]
    targets = targets._replace(
        boxes=targets.boxes.to(ordinary.boxes), regions=targets.regions.to(ordinary.boxes)
    )
    own = match(ordinary, targets)
    union = unite(own, capacity)

    counts = torch.stack([targets.counts.sum(), (union >= 0).sum()]).to(ordinary.boxes.dtype)
    matched_root, other_root = counts[1].sqrt(), (batch * queries - counts[1]).sqrt()
    balance = matched_root / (matched_root + other_root)
    box_count, union_count = terms.average_over_ranks(counts)
    per_noised = box_count * (config.denoising // targets.counts.max().clamp(min=1)).clamp(min=1)

    pays = pays_background(ordinary.boxes, own, targets)
    everyone = torch.ones_like(union[0], dtype=torch.bool)
    by_cost = Pairing(own, union, len(own) * capacity, everyone, pays, box_count, union_count)

    positives = targets.slot_targets.masked_fill(targets.slot_negative, -1)
    exists = targets.slot_groups >= 0
    pays = exists[:, None] & ~targets.ignored[:, None]
    repeated = positives.expand(len(noised.logits), -1, -1)
    by_slot = Pairing(repeated, positives, len(exists) // 2, exists, pays, per_noised, per_noised)

    losses: dict[str, Tensor] = {}
    for groups, pairing, denoising in ((ordinary, by_cost, False), (noised, by_slot, True)):
        suffixes = terms.group_suffixes(layers, denoising)
        for name, values in _losses(groups, pairing, targets, balance, config.loss).items():
            weighted = zip(suffixes, terms.WEIGHTS[name] * values, strict=False)
            losses |= {f"loss_{name}{suffix}": value for suffix, value in weighted}
    return losses
