import io
import json

import numpy as np
import pytest
import torch
from PIL import Image

from models.detector.data.loaders import Settings
from models.detector.data.schedule import Schedule
from models.detector.data.table import load_table

# Greys keep their order of brightness under every photometric distortion, and stay apart from black.
BACKGROUND, MARK = 90, 250


@pytest.fixture(scope="session")
def encode():
    """A smooth, colourful picture as the bytes of a file."""

    def encode(size=(96, 64), mode="RGB", format="JPEG", orientation=None, **options):
        patches = np.random.default_rng(0).integers(256, size=(3, 4, 3), dtype=np.uint8)
        image = Image.fromarray(patches).resize(size, Image.Resampling.BILINEAR).convert(mode)
        if orientation:
            options["exif"] = Image.Exif()
            options["exif"][0x0112] = orientation
        file = io.BytesIO()
        image.save(file, format, **options)
        return file.getvalue()

    return encode


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    """Twelve grey images of different sizes, each with one white box whose class is the image's number."""
    folder, rng = tmp_path_factory.mktemp("marked"), np.random.default_rng(0)
    coco = {"images": [], "annotations": []}
    for number in range(12):
        width, height = (int(side) for side in rng.integers(150, 260, 2))
        x, y, w, h = (int(value) for value in (*rng.integers(5, 60, 2), *rng.integers(50, 85, 2)))
        pixels = np.full((height, width, 3), BACKGROUND, np.uint8)
        pixels[y : y + h, x : x + w] = MARK
        Image.fromarray(pixels).save(folder / f"{number:02}.jpg", quality=95)
        coco["images"].append({"id": number, "file_name": f"{number:02}.jpg", "tags": {"odd": number % 2}})
        coco["annotations"].append({"image_id": number, "category_id": number, "bbox": [x, y, w, h]})
    (folder / "coco.json").write_text(json.dumps(coco))
    return load_table(folder / "coco.json", folder, max_megapixels=1)[0]


@pytest.fixture
def build(marked):
    """Builds loaders of twelve epochs, the last two of them light, and closes them afterwards."""
    built = []

    def build(kind, table=marked, size=128, device="cpu", batch_size=4, workers=0, **settings):
        settings = Settings(device=torch.device(device), batch_size=batch_size, workers=workers, **settings)
        built.append(kind(table, Schedule(size, epochs=12), settings))
        return built[-1]

    yield build
    for loader in built:
        loader.close()


@pytest.fixture(scope="session")
def assert_box_fits():
    """For an image from `marked`: the white pixels are where its box says."""

    def assert_box_fits(image, boxes):
        grey = image.float().mean(0).cpu()
        side = len(grey)
        (x, y, w, h), *others = (boxes * side).tolist()
        assert not others
        # The background is at most 0.7 of the mark, whatever the distortion.
        rows, columns = torch.nonzero(grey > 0.8 * grey.max()).T
        found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert [int(edge) for edge in found] == pytest.approx(
            [x - w / 2, y - h / 2, x + w / 2, y + h / 2], abs=2
        )

    return assert_box_fits
