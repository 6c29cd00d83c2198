"""Denoising queries: targets with noise on them, which the decoder must restore or reject."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from models.detector.boxes import corners
from models.detector.config import ORDINARY
from models.detector.targets import PaddedTargets

DRAWS = 6
"""Random numbers a query: one for each edge, whether to change the label, and the new label."""
RELABELLED = 0.25


class NoisedQueries(NamedTuple):
    labels: Tensor  # [batch, slots]; the class count stands for "no target"
    boxes: Tensor  # [batch, slots, 4]
    groups: Tensor  # [slots]


def add_noise(targets: PaddedTargets, noise: Tensor, classes: int) -> NoisedQueries:
    """`noise` is uniform in [0, 1), [batch, slots, DRAWS]."""
    source = targets.slot_targets.clamp(min=0)
    real = targets.slot_targets >= 0
    labels = targets.labels.gather(1, source)
    labels = torch.where(noise[..., 4] < RELABELLED, (noise[..., 5] * classes).long(), labels)

    # A positive's edges move by up to half of the box's size, a negative's by between half and all of it.
    boxes = targets.boxes.gather(1, source[..., None].expand(-1, -1, 4)) * real[..., None]
    signed = 2 * noise[..., :4] - 1
    moves = (signed + signed.sign() * targets.slot_negative[:, None]) * boxes[..., 2:].repeat(1, 1, 2) / 2
    low, high = (torch.cat(corners(boxes), -1) + moves).clamp(0, 1).chunk(2, -1)
    boxes = torch.cat([(low + high) / 2, (high - low).abs()], -1).clamp(1e-5, 1 - 1e-5)
    return NoisedQueries(labels.masked_fill(~real, classes), boxes, targets.slot_groups)


def all_groups(groups: Tensor, queries: int) -> Tensor:
    """The denoising queries' groups, and then the ordinary queries'."""
    return F.pad(groups, (0, queries), value=ORDINARY)


def visibility(groups: Tensor, queries: int = 0) -> Tensor:
    """Who may attend to whom: all see the ordinary queries, and a denoising query its own group too."""
    groups = all_groups(groups, queries)
    return (groups[:, None] == groups) | (groups == ORDINARY)
