"""A batch's annotations as a few rectangular tensors, made once a step on the host."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.detector.config import CriterionConfig
from models.detector.data.batch import Target

SMALLEST_BUCKET = 25
"""Doubled twice it is 100, the most boxes that need no more than the usual 200 denoising queries."""


class PaddedTargets(NamedTuple):
    labels: Tensor  # [batch, capacity]
    boxes: Tensor  # [batch, capacity, 4]
    counts: Tensor  # [batch]
    regions: Tensor  # [batch, capacity, 4], the boxes of suppression's source classes; padding is empty
    suppressed: Tensor  # [batch, classes], what this image's regions switch off
    ignored: Tensor  # [batch, classes], what this image's tags switch off
    slot_targets: Tensor  # [batch, slots], the target that a denoising query is made from, or -1
    slot_negative: Tensor  # [slots]
    slot_groups: Tensor  # [slots], -1 for the slots past the last group, which exist only as padding

    def to(self, device: torch.device) -> "PaddedTargets":
        return PaddedTargets(*(send(part, device) for part in self))


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy to the device without waiting for it, which takes pinned memory."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def bucket(boxes: int) -> int:
    """The capacity that holds this many boxes an image. There is no largest, so no box is ever dropped."""
    capacity = SMALLEST_BUCKET
    while capacity < boxes:
        capacity *= 2
    return capacity


def pad_targets(
    targets: Sequence[Target], config: CriterionConfig, capacity: int | None = None
) -> PaddedTargets:
    """With a `capacity`, every shape depends on it alone. Without, shapes are the least that fit."""
    batch = len(targets)
    labels = torch.cat([target.labels for target in targets]).numpy()
    boxes = torch.cat([target.boxes for target in targets]).numpy()
    images = np.repeat(np.arange(batch), [target.labels.shape[0] for target in targets])
    if (unknown := labels[(labels < 0) | (labels >= config.classes)]).size:
        raise ValueError(f"a box has class {unknown[0]}, but classes are 0 to {config.classes - 1}")

    is_region = np.zeros(len(labels), bool)
    suppressed, ignored = np.zeros((2, batch, config.classes), bool)
    for source, classes in config.suppress.items():
        is_region |= labels == source
        suppressed[np.ix_(images[labels == source], classes)] = True
    for tag, classes in config.ignore_tags.items():
        ignored[np.ix_([target.tags.get(tag) == 0 for target in targets], classes)] = True

    counts, region_counts = (np.bincount(images[kind], minlength=batch) for kind in (~is_region, is_region))
    most = int(counts.max())
    needed = max(most, int(region_counts.max()), 1)
    if capacity is not None and capacity < needed:
        raise ValueError(f"an image has {needed} boxes, and the capacity is {capacity}")

    def spread(values: np.ndarray, per_image: np.ndarray) -> np.ndarray:
        rows = np.zeros((batch, capacity or needed, *values.shape[1:]), values.dtype)
        rows[np.arange(rows.shape[1]) < per_image[:, None]] = values
        return rows

    # Each denoising group is `most` positive queries and then `most` negative ones.
    run = max(most, 1)
    used = 2 * most * max(1, config.denoising // run)
    slots = np.arange(used if capacity is None else 2 * max(config.denoising, capacity))
    parts = (
        spread(labels[~is_region], counts),
        spread(boxes[~is_region], counts),
        counts,
        spread(boxes[is_region], region_counts),
        suppressed,
        ignored,
        np.where((slots < used) & (slots % run < counts[:, None]), slots % run, -1),
        slots // run % 2 == 1,
        np.where(slots < used, slots // (2 * run), -1),
    )
    return PaddedTargets(*map(torch.from_numpy, parts))
