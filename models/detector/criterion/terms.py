"""The formulas that both criteria use. They work on single pairs and broadcast over any leading axes."""

from collections.abc import Mapping

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from models.detector.boxes import edge_bins, iou_and_giou
from models.detector.config import TEMPERATURE, WORST_COST
from models.runtime.graphs import on_host

WEIGHTS = {"mal": 1.0, "vfl": 1.0, "bbox": 5.0, "giou": 2.0, "fgl": 0.15, "ddf": 1.5}


def matching_cost(logits: Tensor, boxes: Tensor, target_boxes: Tensor) -> Tensor:
    """What it costs to give a target to a query whose logit for the target's class is `logits`.

    Computed in float64 and rounded to float32, so the bits do not depend on a tensor's shape or device,
    and equal costs stay equal. A diverged model's costs are made finite for the solver's sake: its loss
    is still not finite, and that stops the run.
    """
    p, boxes, target_boxes = logits.double().sigmoid(), boxes.double(), target_boxes.double()
    focal = 0.75 * p**2 * (1 - p + 1e-8).log() - 0.25 * (1 - p) ** 2 * (p + 1e-8).log()
    cost = 2 * focal + 5 * (boxes - target_boxes).abs().sum(-1) - 2 * iou_and_giou(boxes, target_boxes)[1]
    return cost.float().nan_to_num(WORST_COST, WORST_COST, WORST_COST)


def background_weight(logits: Tensor, loss: str) -> Tensor:
    p = logits.detach().sigmoid()
    return p * p.sqrt() if loss == "mal" else 0.75 * p**2


def matched_target_and_weight(iou: Tensor, loss: str) -> tuple[Tensor, Tensor]:
    return (iou**1.5, torch.ones_like(iou)) if loss == "mal" else (iou, iou)


def edge_loss(edges: Tensor, reference: Tensor, target_boxes: Tensor) -> Tensor:
    """Cross-entropy against the two bins on either side of each true edge, summed over the four edges."""
    below, share = edge_bins(reference, target_boxes)
    bins = torch.stack([below, below + 1], -1).expand(*edges.shape[:-1], 2)
    return -(edges.log_softmax(-1).gather(-1, bins) * torch.stack([1 - share, share], -1)).sum((-2, -1))


def divergence(edges: Tensor, teacher: Tensor) -> Tensor:
    """How far the softened distributions are from the teacher's, averaged over the four edges."""
    learnt, taught = (F.log_softmax(x / TEMPERATURE, -1) for x in (edges, teacher.detach()))
    return TEMPERATURE**2 * (taught.exp() * (taught - learnt)).sum(-1).mean(-1)


def average_over_ranks(counts: Tensor) -> Tensor:
    """At least 1. DDP averages gradients, so dividing by the mean count weighs every box alike."""
    if dist.is_available() and dist.is_initialized():
        counts = counts / dist.get_world_size()
        on_host(lambda: dist.all_reduce(counts))
    return counts.clamp(min=1)


def group_suffixes(layers: int, denoising: bool) -> list[str]:
    """What the groups are called in a loss's key, in the order of `Groups`."""
    if denoising:
        return [*(f"_dn_{layer}" for layer in range(layers)), "_dn_pre"]
    return [*(f"_aux_{layer}" for layer in range(layers - 1)), "", "_pre", "_enc_0"]


def total(losses: Mapping[str, Tensor]) -> Tensor:
    return torch.stack(list(losses.values())).sum()
