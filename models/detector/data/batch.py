"""What a loader hands to the training step."""

from dataclasses import dataclass, field, replace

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


@dataclass(frozen=True)
class Batch:
    images: Tensor
    """RGB [batch, 3, height, width]: uint8, or float in [0, 1]; on the host or on the device."""
    targets: list[Target]

    def pin_memory(self) -> "Batch":
        """Called by a `DataLoader` that pins memory."""
        return replace(self, images=self.images.pin_memory())
