"""The decoder: each layer refines a distribution over every edge of the first layer's box."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.detector.boxes import BINS, EDGE_REACH, EDGE_SCALE, bin_offsets, move_edges
from models.detector.config import DetectorConfig
from models.detector.deformable import DeformableAttention
from models.detector.layers import MLP, Fusable, Linear, ResidualNorm, SelfAttention, full_precision
from models.detector.memory import Memory

PEAKS = 4


class Groups(NamedTuple):
    """Predictions, stacked: every decoder layer in order, then `pre`, then `enc` where there is one."""

    logits: Tensor  # [groups, batch, queries, classes]
    boxes: Tensor  # [groups, batch, queries, 4]
    edges: Tensor  # [layers, batch, queries, 4, BINS], logits


def class_head(config: DetectorConfig) -> Linear:
    """Starts out giving every class 1%, or the background's loss would swamp the first steps."""
    head = Linear(config.width, config.classes)
    nn.init.constant_(head.bias, -math.log(99))
    return head


def decoder_mlp(config: DetectorConfig, *widths: int) -> MLP:
    return MLP(*widths, activation={"relu": F.relu, "silu": F.silu}[config.activation])


def summarise(edges: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    """Each edge's expected offset, and its highest probabilities followed by their mean."""
    probabilities = edges.softmax(-1)
    peaks = probabilities.topk(PEAKS).values
    return (probabilities * offsets).sum(-1), torch.cat([peaks, peaks.mean(-1, keepdim=True)], -1)


class DecoderLayer(Fusable):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        width = config.width
        self.attention = SelfAttention(width, config.heads)
        self.attention_norm = ResidualNorm(width)
        self.look = DeformableAttention(config)
        self.gate = Linear(2 * width, 2 * width)
        self.gate_norm = ResidualNorm(width)
        self.mlp = decoder_mlp(config, width, config.feedforward, width)
        self.mlp_norm = ResidualNorm(width)
        nn.init.zeros_(self.gate.weight)
        nn.init.zeros_(self.gate.bias)

    def forward(
        self, x: Tensor, position: Tensor, boxes: Tensor, memory: Memory, visible: Tensor | None
    ) -> Tensor:
        x = self.attention_norm(x, self.attention(x, position, visible))
        alone, placed = self.alone_and_with(x, position)
        seen = self.look(placed, boxes, memory)
        x = self.gate_norm(x, seen, self.gate(torch.cat([alone, seen.to(alone.dtype)], -1)))
        return self.mlp_norm(x, self.mlp(x))


class Head(Fusable):
    """One layer's predictions. Sharp edges raise a query's scores, through `quality`."""

    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        width = config.width
        self.classify = class_head(config)
        self.refine = decoder_mlp(config, width, width, width, 4 * BINS).starting_at_zero()
        self.quality = decoder_mlp(config, 4 * (PEAKS + 1), 64, 1).starting_at_zero()

    def forward(self, edges: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """How far each edge moves, and what is added to the class logits."""
        if self.runs_fused(edges):
            from models.detector.kernels.distribution import fused_summarise

            moves, peaks = fused_summarise(edges, offsets, PEAKS)
        else:
            moves, peaks = summarise(edges, offsets)
        return moves, self.quality(peaks.flatten(-2))


class Decoder(Fusable):
    def __init__(self, config: DetectorConfig) -> None:
        super().__init__()
        width = config.width
        self.position = decoder_mlp(config, 4, 2 * width, width)
        self.layers = nn.ModuleList(DecoderLayer(config) for _ in range(config.layers))
        self.heads = nn.ModuleList(Head(config) for _ in range(config.layers))
        self.first_box = decoder_mlp(config, width, width, width, 4).starting_at_zero()
        # Constants, which published checkpoints and parameter counts hold as frozen parameters.
        self.edge_reach = nn.Parameter(torch.tensor([EDGE_REACH]), requires_grad=False)
        self.edge_scale = nn.Parameter(torch.tensor([EDGE_SCALE]), requires_grad=False)

    def forward(self, x: Tensor, boxes: Tensor, memory: Memory, visible: Tensor | None) -> Groups:
        offsets = bin_offsets(self.edge_reach, self.edge_scale)
        all_logits: list[Tensor] = []
        all_boxes: list[Tensor] = []
        all_edges: list[Tensor] = []
        for index, (layer, head) in enumerate(zip(self.layers, self.heads, strict=True)):
            assert isinstance(head, Head)
            previous = x.detach()
            x = layer(x, self.position(boxes).clamp(-10, 10), boxes, memory, visible)
            if index == 0:
                pre_logits = logits = full_precision(head.classify(x))
                pre_boxes = (self.first_box(x) + boxes.logit(1e-5)).sigmoid()
                edges = full_precision(head.refine(x)).unflatten(-1, (4, BINS))
            else:
                alone, with_previous = self.alone_and_with(x, previous)
                logits = full_precision(head.classify(alone))
                edges = edges + head.refine(with_previous).unflatten(-1, (4, BINS))
            moves, quality = head(edges, offsets)
            all_logits.append(logits + quality)
            all_boxes.append(move_edges(pre_boxes.detach(), moves, self.edge_scale))
            all_edges.append(edges)
            boxes = all_boxes[-1].detach()
        return Groups(
            torch.stack([*all_logits, pre_logits]),
            torch.stack([*all_boxes, pre_boxes]),
            torch.stack(all_edges),
        )
