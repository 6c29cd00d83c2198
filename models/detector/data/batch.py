"""What a loader hands to the training step."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Target:
    """One image's annotations. They stay on the host, so reading them never waits for a GPU."""

    labels: Tensor
    """int64 [n]: class numbers, contiguous from 0. n may be 0."""
    boxes: Tensor
    """float32 [n, 4]: centre x, centre y, width and height, as fractions of the image."""
    tags: dict[str, int] = field(default_factory=dict)
    """Image-level tags, such as `{"pallets_annotated": 0}`."""

    def __reduce__(self) -> tuple[Any, ...]:
        # A tensor leaves a worker process as a file descriptor. Two for each prefetched image would be
        # slow and would pass the usual limit of 1,024 open files, so these few numbers go by value.
        return _target_from_arrays, (self.labels.numpy(), self.boxes.numpy(), self.tags)


def _target_from_arrays(labels: Any, boxes: Any, tags: dict[str, int]) -> Target:
    return Target(torch.from_numpy(labels), torch.from_numpy(boxes), tags)


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """RGB [batch, 3, height, width]: uint8, or float in [0, 1]; on the host or on the device."""
    targets: list[Target]

    def pin_memory(self) -> "Batch":
        """Called by a `DataLoader` that pins memory."""
        return replace(self, images=self.images.pin_memory())
