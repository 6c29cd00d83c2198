"""Carries out an augmentation plan with Pillow: the pixels of `Transforms.apply`, exactly, for less work.

Little of the zoomed-out canvas is made, and colours are changed only where they will be seen.
"""

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2 import functional as F

from models.detector.data.transforms import Plan

_BILINEAR = Image.Resampling.BILINEAR


def render_pillow(image: Image.Image, plan: Plan, side: int) -> Tensor:
    """uint8 [3, side, side]."""
    colour = plan.colour
    changes = [
        (change, amount)
        for change, amount, neutral in (
            (F.adjust_brightness, colour.brightness, 1),
            (F.adjust_contrast, colour.early_contrast, 1),
            (F.adjust_saturation, colour.saturation, 1),
            (F.adjust_hue, colour.hue, 0),
            (F.adjust_contrast, colour.late_contrast, 1),
        )
        if amount != neutral
    ]
    # Contrast turns about the mean of the whole image, so the crop has to wait for it.
    while any(change is F.adjust_contrast for change, _ in changes):
        change, amount = changes.pop(0)
        image = change(image, amount)
    left, top = max(plan.left, 0), max(plan.top, 0)
    right, bottom = min(plan.left + plan.width, image.width), min(plan.top + plan.height, image.height)
    image = _window(image, left, top, right - left, bottom - top)
    for change, amount in changes:
        image = change(image, amount)

    left, top, width = plan.left - left, plan.top - top, plan.width
    if plan.flip:
        image, left = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), image.width - width - left
    # Pillow resizes a wide image across and then down, so the black rows can wait until it is narrow.
    # It may take a tall one in the other order, which rounds differently.
    if plan.height <= width:
        image = _window(image, left, 0, width, image.height).resize((side, image.height), _BILINEAR)
        left, width = 0, side
    image = _window(image, left, top, width, plan.height).resize((side, side), _BILINEAR)
    return F.pil_to_tensor(image)[list(colour.channels)]


def _window(image: Image.Image, left: int, top: int, width: int, height: int) -> Image.Image:
    """Black where it reaches past the image."""
    if (left, top, width, height) == (0, 0, *image.size):
        return image
    return image.crop((left, top, left + width, top + height))
