"""The training transforms, in two forms that make the same random choices.

`Transforms.apply` is torchvision's pipeline. `Transforms.plan` moves the boxes only, and says what is to be
done with the pixels, for `render.py` to do on a GPU or `render_pillow.py` on a CPU.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torchvision import tv_tensors
from torchvision.transforms import v2

from models.detector.data.iou_crop import QuickIoUCrop


@dataclass(frozen=True)
class Colour:
    """A photometric distortion. The defaults change nothing."""

    brightness: float = 1.0
    early_contrast: float = 1.0
    saturation: float = 1.0
    hue: float = 0.0
    late_contrast: float = 1.0
    channels: tuple[int, ...] = (0, 1, 2)


@dataclass(frozen=True)
class Plan:
    """The window of an image that is to fill the output. Where it reaches past the image it is black."""

    left: int
    top: int
    width: int
    height: int
    flip: bool
    colour: Colour


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """torchvision draws from the global generator. Lend it, and leave it as it was."""
    state = torch.get_rng_state()
    torch.default_generator.manual_seed(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)


class Transforms:
    """Boxes go in as corners in pixels, and come out as centre and size in [0, 1]."""

    def __init__(self, size: int, *, training: bool = True) -> None:
        self.size, self.training = size, training
        self._distort = v2.RandomPhotometricDistort(p=0.5)
        self._zoom_out = v2.RandomZoomOut(fill=0, p=0.5)
        self._crop = v2.RandomApply([v2.RandomIoUCrop()], p=0.8)
        self._quick_crop = QuickIoUCrop()
        self._flip = v2.RandomHorizontalFlip()
        self._resize = v2.Resize((size, size))

    def apply(
        self, image: Image.Image, labels: Tensor, boxes: Tensor, heavy: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The image as uint8 [3, size, size], and the labels and boxes that are left."""
        steps = [self._distort, self._zoom_out, self._crop] if self.training and heavy else []
        steps += [self._flip, self._resize] if self.training else [self._resize]
        image, moved = v2.Compose(steps)(image, _on_canvas(boxes, image.width, image.height))
        return v2.functional.pil_to_tensor(image), *self._finish(labels, moved)

    def plan(
        self, width: int, height: int, labels: Tensor, boxes: Tensor, heavy: bool
    ) -> tuple[Plan, Tensor, Tensor]:
        moved = _on_canvas(boxes, width, height)
        left, top, colour = 0, 0, Colour()
        if self.training and heavy:
            colour = _colour(self._distort.make_params([torch.empty(3, 1, 1)]))
            if torch.rand(1) < self._zoom_out.p:
                zoom = self._zoom_out.make_params([moved])
                moved = self._zoom_out.transform(moved, zoom)
                left, top = -zoom["padding"][0], -zoom["padding"][1]
            if torch.rand(1) < self._crop.p and (crop := self._quick_crop.make_params([moved])):
                moved = self._quick_crop.transform(moved, crop)
                left, top = left + crop["left"], top + crop["top"]
        flip = self.training and bool(torch.rand(1) < self._flip.p)
        if flip:
            moved = v2.functional.horizontal_flip(moved)
        height, width = moved.canvas_size
        return Plan(left, top, width, height, flip, colour), *self._finish(labels, self._resize(moved))

    def _finish(self, labels: Tensor, moved: tv_tensors.BoundingBoxes) -> tuple[Tensor, Tensor]:
        corners = moved.as_subclass(Tensor)
        if self.training:  # drops what is under a pixel, and what the crop left out, which it sets to zero
            corners, kept = v2.functional.sanitize_bounding_boxes(corners, moved.format, moved.canvas_size)
            labels = labels[kept]
        low, high = (corners / self.size).clamp(0, 1).split(2, dim=1)
        return labels, torch.cat([(low + high) / 2, high - low], dim=1)


def _on_canvas(boxes: Tensor, width: int, height: int) -> tv_tensors.BoundingBoxes:
    return tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width))


def _colour(drawn: dict[str, Any]) -> Colour:
    contrast = "early_contrast" if drawn["contrast_before"] else "late_contrast"
    order = drawn["channel_permutation"]
    given = {
        "brightness": drawn["brightness_factor"],
        contrast: drawn["contrast_factor"],
        "saturation": drawn["saturation_factor"],
        "hue": drawn["hue_factor"],
        "channels": None if order is None else tuple(order.tolist()),
    }
    return Colour(**{name: value for name, value in given.items() if value is not None})
