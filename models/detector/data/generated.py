"""Stand-ins for photographs and their annotations, made from a seed."""

import io
import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

from models.detector.data.images import cores

CLASSES = 80
MOST_BOXES = 14
TAG = "pallets_annotated"
# A decoder's time depends on the bytes it reads. This much grain at this quality gives the 0.36 bytes
# a pixel of a 5-megapixel photograph of 1.8 MB.
_QUALITY, _GRAIN = 90, 14


def dimensions(megapixels: float) -> tuple[int, int]:
    """4:3 in whole JPEG blocks: 5 megapixels are 2592 x 1944."""
    unit = max(1, round((megapixels * 1e6 / (32 * 24)) ** 0.5))
    return 32 * unit, 24 * unit


def _scene(seed: int, number: int, megapixels: float) -> tuple[bytes, list[list[int]]]:
    """A JPEG of coloured rectangles on a soft background, and the rectangles as x, y, width and height."""
    rng = np.random.default_rng([seed, number])
    width, height = dimensions(megapixels)
    darkest, brightest = 0, 256 - 2 * _GRAIN  # leaves room to add the grain
    patches = rng.integers(darkest, brightest, (1 + height // 96, 1 + width // 96, 3), np.uint8)
    pixels = np.array(Image.fromarray(patches).resize((width, height), Image.Resampling.BILINEAR))
    boxes = []
    for _ in range(rng.integers(MOST_BOXES + 1)):
        w, h = (max(2, int(side * 0.03 * 16 ** rng.random())) for side in (width, height))
        x, y = int(rng.integers(width - w)), int(rng.integers(height - h))
        pixels[y : y + h, x : x + w] = rng.integers(darkest, brightest, 3, np.uint8)
        boxes.append([x, y, w, h])
    pixels += rng.integers(2 * _GRAIN + 1, size=(height, width, 1), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=_QUALITY)
    return file.getvalue(), boxes


def _scenes(count: int, megapixels: float, seed: int) -> Sequence[tuple[bytes, list[list[int]]]]:
    with ThreadPoolExecutor(min(cores(), 16)) as pool:
        return list(pool.map(lambda number: _scene(seed, number, megapixels), range(count)))


def generate_jpegs(count: int, megapixels: float, seed: int) -> list[bytes]:
    return [data for data, _ in _scenes(count, megapixels, seed)]


def generate_coco(folder: Path, count: int, megapixels: float, seed: int) -> Path:
    """Write images and their annotation file into `folder`, and return the annotation file."""
    rng = np.random.default_rng(seed)
    images, annotations = [], []
    for number, (data, boxes) in enumerate(_scenes(count, megapixels, seed)):
        name = f"{number:06}.jpg"
        (folder / name).write_bytes(data)
        images.append({"id": number, "file_name": name, "tags": [{TAG: 0}, {TAG: 1}, {}][number % 3]})
        for box in boxes:
            # A few classes take most boxes, as in real data.
            annotations.append(
                {"image_id": number, "category_id": int(CLASSES * rng.random() ** 3), "bbox": box}
            )
    categories = [{"id": number} for number in range(CLASSES)]
    path = folder / "instances.json"
    path.write_text(json.dumps({"images": images, "annotations": annotations, "categories": categories}))
    return path
