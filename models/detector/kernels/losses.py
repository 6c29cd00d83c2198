"""All five losses of a stack of groups in three kernels each way, where PyTorch launches some 300.

A row is one query of one image. The kernels here give each row's loss or, if they are handed the gradients
of the groups' losses, the gradient of the predictions.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from models.detector.boxes import BINS, standard_offsets
from models.detector.config import TEMPERATURE
from models.detector.kernels.box_losses import box_gradients, box_losses
from models.detector.pairing import Pairing

BOX_ROWS = 128
CLASS_TILE = 512
EDGE_ROWS = 1


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    # The second term puts back what that sum's rounding lost.
    return tl.maximum(x, 0.0) + (tl.log(rounded) + (small - (rounded - 1)) / rounded)


@triton.jit(do_not_specialize=["rows", "queries", "capacity"])
def _class_loss(
    logits: tl.tensor, labels: tl.tensor, owners: tl.tensor, ious: tl.tensor, pays: tl.tensor,
    per_box: tl.tensor, d_loss: tl.tensor, out: tl.tensor, rows: tl.tensor, queries: tl.tensor,
    capacity: tl.tensor, LOSS: tl.constexpr, CLASSES: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    group, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    here, live = (group * rows + row).to(tl.int64), row < rows
    label = tl.arange(0, BLOCK)[None, :]
    inside = live & (label < CLASSES)
    x = tl.load(logits + here * CLASSES + label, inside, 0.0)
    owner, iou = tl.load(owners + here, live, -1), tl.load(ious + here, live, 0.0)
    matched = label == tl.load(labels + row // queries * capacity + owner, owner >= 0, -1)

    p = tl.sigmoid(x)
    if LOSS == "mal":
        target, weight, background = iou * tl.sqrt(iou), 1.0, p * tl.sqrt(p)
    else:
        target, weight, background = iou, iou, 0.75 * p * p
    background *= tl.load(pays + here * CLASSES + label, inside, 0).to(tl.float32)
    target, weight = tl.where(matched, target, 0.0), tl.where(matched, weight, background)
    if d_loss is None:
        total = tl.sum(weight * (_softplus(x) - target * x), 1, keep_dims=True)
        tl.store(out + here, total / tl.load(per_box), live)
    else:
        share = tl.load(d_loss + group) / tl.load(per_box)
        tl.store(out + here * CLASSES + label, weight * (p - target) * share, inside)


@triton.jit
def _below_peak(edges: tl.tensor, live: tl.tensor, real: tl.tensor) -> tl.tensor:
    """Each logit less its edge's highest. The padding's bins are so far below that they have no weight."""
    x = tl.where(real, tl.load(edges, live & real, 0.0), -1e30)
    return x - tl.max(x, 2, keep_dims=True)


@triton.jit
def _softmax(x: tl.tensor) -> tuple[tl.tensor, ...]:
    """The probabilities and their logarithms."""
    powers = tl.exp(x)
    total = tl.sum(powers, 2, keep_dims=True)
    return powers * (1 / total), x - tl.log(total)


@triton.jit
def _sum_edges(x: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(x, 1, keep_dims=True), 2, keep_dims=True)


@triton.jit(do_not_specialize=["rows"])
def _edge_losses(
    edges: tl.tensor, true_bins: tl.tensor, ious: tl.tensor, confidences: tl.tensor, per_pair: tl.tensor,
    matched_share: tl.tensor, fgl: tl.tensor, ddf: tl.tensor, d_edges: tl.tensor, rows: tl.tensor,
    TEMPERATURE: tl.constexpr, BINS: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`fgl` and `ddf` get each row's loss or, if there is a `d_edges`, hold each layer's gradient."""
    layer, last = tl.program_id(1), tl.num_programs(1) - 1
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None, None]
    edge, bins = 4 * row + tl.arange(0, 4)[None, :, None], tl.arange(0, BLOCK)[None, None, :]
    here, live, real = layer * rows + row, row < rows, bins < BINS
    places, layer_size = edge * BINS + bins, rows.to(tl.int64) * 4 * BINS
    x = _below_peak(edges + layer * layer_size + places, live, real)
    teacher = _below_peak(edges + last * layer_size + places, live, real)
    p, log_p = _softmax(x)
    learnt, log_learnt = _softmax(x * (1 / TEMPERATURE))
    taught, log_taught = _softmax(teacher * (1 / TEMPERATURE))

    true = tl.maximum(1 - tl.abs(bins - tl.load(true_bins + edge, live, 0.0)), 0.0)
    iou = tl.load(ious + here, live, 0.0)
    fgl_weight = iou / tl.load(per_pair)
    ddf_weight = (iou * tl.load(matched_share) + tl.load(confidences + row, live, 0.0)) / 4
    if d_edges is None:
        tl.store(fgl + here, -_sum_edges(true * log_p) * fgl_weight, live)
        divergence = _sum_edges(taught * (log_taught - log_learnt))
        tl.store(ddf + here, TEMPERATURE * TEMPERATURE * divergence * ddf_weight, live)
    else:
        gradient = (p - true) * (fgl_weight * tl.load(fgl + layer))
        gradient += (learnt - taught) * (TEMPERATURE * ddf_weight * tl.load(ddf + layer, layer < last, 0.0))
        tl.store(d_edges + layer * layer_size + places, gradient, live & real)


class _Launches:
    """What both directions read. The forward pass fills the IoUs and the true bins."""

    def __init__(
        self, pairing: Pairing, targets: tuple[Tensor, Tensor], ddf_weights: tuple[Tensor, Tensor], loss: str,
        logits: Tensor,
    ) -> None:  # fmt: skip
        self.groups, images, queries, self.classes = logits.shape
        self.rows, self.loss = images * queries, loss
        self.labels, self.targets = (part.contiguous() for part in targets)
        self.sizes = self.rows, queries, self.labels.shape[1]
        self.per_box, self.per_pair = pairing.per_box, pairing.per_pair
        self.matched_share, self.confidences = ddf_weights
        self.own, self.union = pairing.own.contiguous(), pairing.union.contiguous()
        self.pays = pairing.pays.expand_as(logits).contiguous()
        self.union_ious, self.own_ious = (logits.new_empty(self.groups, self.rows) for _ in range(2))
        self.true_bins = logits.new_empty(self.rows, 4)

    def on_boxes(self, kernel: Any, boxes: Tensor, *arguments: object) -> None:
        grid = triton.cdiv(self.rows, BOX_ROWS), self.groups
        # With fused multiply-adds, equal edges would not stay equal.
        kernel[grid](
            boxes, self.targets, self.union, self.per_pair, *arguments, BOX_ROWS, enable_fp_fusion=False
        )

    def on_logits(self, logits: Tensor, d_loss: Tensor | None, out: Tensor) -> None:
        block = triton.next_power_of_2(self.classes)
        rows = max(1, CLASS_TILE // block)
        inputs = logits, self.labels, self.own, self.own_ious, self.pays, self.per_box, d_loss
        _class_loss[(triton.cdiv(self.rows, rows), self.groups)](
            *inputs, out, *self.sizes, self.loss, self.classes, block, rows, num_warps=1
        )

    def on_edges(self, edges: Tensor, fgl: Tensor, ddf: Tensor, d_edges: Tensor | None) -> None:
        inputs = edges, self.true_bins, self.union_ious, self.confidences, self.per_pair, self.matched_share
        shape = TEMPERATURE, BINS, triton.next_power_of_2(BINS), EDGE_ROWS
        _edge_losses[(triton.cdiv(self.rows, EDGE_ROWS), len(edges))](
            *inputs, fgl, ddf, d_edges, self.rows, *shape, num_warps=1, enable_fp_fusion=False
        )


class _Losses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, boxes: Tensor, edges: Tensor, run: _Launches) -> tuple[Tensor, ...]:
        layers = len(edges)
        # Each kind starts at a multiple of 16 bytes, or every alignment would have a kernel of its own.
        by_row = logits.new_zeros(5, 4 * triton.cdiv(run.groups, 4), run.rows)
        classes, bbox, giou, fgl, ddf = by_row
        table = standard_offsets(boxes.device, boxes.dtype)
        found = bbox, giou, run.union_ious, run.own_ious, run.true_bins
        run.on_boxes(box_losses, boxes, run.own, table, *found, *run.sizes, layers)
        run.on_logits(logits, None, classes)
        run.on_edges(edges, fgl, ddf, None)
        ctx.save_for_backward(logits, boxes, edges)
        ctx.run = run
        counts = run.groups, run.groups, run.groups, layers, layers - 1
        return tuple(sums[:count] for sums, count in zip(by_row.sum(2), counts, strict=True))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        logits, boxes, edges = ctx.saved_tensors
        d_logits, d_boxes, d_edges = map(torch.empty_like, (logits, boxes, edges))
        d_classes, d_bbox, d_giou, d_fgl, d_ddf = (gradient.contiguous() for gradient in incoming)
        ctx.run.on_boxes(box_gradients, boxes, d_bbox, d_giou, d_boxes, *ctx.run.sizes)
        ctx.run.on_logits(logits, d_classes, d_logits)
        ctx.run.on_edges(edges, d_fgl, d_ddf, d_edges)
        return d_logits, d_boxes, d_edges, None


def fused_losses(
    groups: tuple[Tensor, Tensor, Tensor],
    pairing: Pairing,
    targets: tuple[Tensor, Tensor],
    ddf_weights: tuple[Tensor, Tensor],
    loss: str,
) -> tuple[Tensor, ...]:
    """What `_plain_losses` in `criterion.tuned` does, in float32. `targets` are the labels and the boxes."""
    logits, boxes, edges = (part.contiguous() for part in groups)
    return _Losses.apply(logits, boxes, edges, _Launches(pairing, targets, ddf_weights, loss, logits))
