import io
import os
import struct

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile

from models.detector.data import decoders, images
from models.detector.data.generated import dimensions, generate_jpegs

pytestmark = pytest.mark.filterwarnings("ignore:The given buffer is not writable")

KINDS = {
    "plain": {},
    "odd size": {"size": (97, 61)},
    "grey": {"mode": "L"},
    "cmyk": {"mode": "CMYK"},
    "progressive": {"progressive": True},
    "4:4:4": {"subsampling": 0},
    "stored as rgb": {"keep_rgb": True},
    "upside down": {"orientation": 3},
    "on its side": {"orientation": 6},
    "png": {"format": "PNG"},
    "png with alpha": {"format": "PNG", "mode": "RGBA"},
    "bmp": {"format": "BMP"},
}


@pytest.fixture(params=["Pillow", "OpenCV", "Torchvision", "TurboJpeg"])
def decoder(request):
    if module := {"OpenCV": "cv2", "TurboJpeg": "simplejpeg"}.get(request.param):
        pytest.importorskip(module)
    return getattr(decoders, request.param)()


def stored_pixels(data):
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).astype(int)


def difference(pixels, data):
    found, expected = decoders.as_array(pixels), stored_pixels(data)
    assert (found.shape, found.dtype) == (expected.shape, np.uint8)
    return abs(found - expected)


@pytest.mark.parametrize("kind", KINDS)
def test_gives_rgb_as_stored(decoder, encode, kind):
    data = encode(**KINDS[kind])
    assert difference(decoder(data), data).max() <= 2
    assert decoder.fallbacks <= (kind in ("png", "png with alpha", "bmp", "cmyk"))


def test_sixteen_bit_png_is_scaled_not_clipped(decoder):
    file = io.BytesIO()
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(file, "PNG")
    assert (decoders.as_array(decoder(file.getvalue())) == 100).all()


def test_fallback_is_counted(encode):
    pytest.importorskip("simplejpeg")
    decoder = decoders.TurboJpeg()
    for data in (encode(), encode(format="PNG"), encode(format="PNG")):
        decoder(data)
    assert decoder.fallbacks == 2


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_reduced_scale(decoder, encode, factor):
    data = encode(size=(521, 395), orientation=6)
    found = decoders.as_array(decoder(data, factor))
    assert found.shape == (-(-395 // factor), -(-521 // factor), 3)
    assert abs(found.astype(int) - Image.open(io.BytesIO(data)).reduce(factor)).mean() < 2
    assert decoder.fallbacks == isinstance(decoder, decoders.Torchvision)


def test_reduction_keeps_the_training_size():
    sizes = [(2592, 1944), (4096, 2048), (1024, 1023), (9000, 9000)]
    assert [decoders.reduction_for(*size, 512) for size in sizes] == [2, 4, 1, 8]


def test_real_files(decoder, real_data):
    folder = real_data / "jpeg"
    good, left_out = images.check_files(folder, [path.name for path in folder.glob("*.jpg")], 100)
    assert [why.split()[0] for why in left_out] == ["hopper_truncated.jpg"]
    for name in good:
        data = (folder / name).read_bytes()
        assert difference(decoder(data), data).max() <= 2, name


@pytest.mark.gpu
def test_nvjpeg_takes_a_mixed_batch(encode):
    files = [encode(**options) for options in KINDS.values()]
    decoder = decoders.NvJpeg(torch.device("cuda"))
    for kind, data, pixels in zip(KINDS, files, decoder(files), strict=True):
        assert pixels.is_cuda
        assert difference(pixels, data).mean() < 2.5, kind
    assert decoder.fallbacks == 5  # CMYK, stored as RGB, and the three that are no JPEG


@pytest.mark.gpu
def test_nvjpeg_real_files(real_data):
    paths = [path for path in sorted(real_data.rglob("*.jpg")) if "truncated" not in path.name]
    files = [path.read_bytes() for path in paths]
    for path, data, pixels in zip(paths, files, decoders.NvJpeg(torch.device("cuda"))(files), strict=True):
        assert difference(pixels, data).mean() < 2.5, path.name


@pytest.mark.gpu
def test_nvjpeg_spares_memory_that_queued_kernels_will_read(encode):
    data, decoder = encode(size=(1024, 1024)), decoders.NvJpeg(torch.device("cuda"))
    decoder([data])
    for _ in range(5):
        ones = [torch.ones(3, 1024, 1024, dtype=torch.uint8, device="cuda") for _ in range(8)]
        torch.cuda._sleep(100_000_000)
        highest = torch.stack([tensor.max() for tensor in ones])
        del ones
        decoder([data] * 8)
        assert highest.tolist() == [1] * 8


def test_unreadable_files_are_named_with_the_cause(tmp_path, encode):
    contents = {"good.jpg": encode(), "cut.jpg": encode()[:-300], "empty.jpg": b"", "page.jpg": b"<html>"}
    for name, data in contents.items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "link.jpg").symlink_to("gone")
    os.mkfifo(tmp_path / "pipe.jpg")
    good, left_out = images.check_files(tmp_path, images.list_files(tmp_path), 1)
    assert list(good) == ["good.jpg"]
    assert left_out[0].startswith("cut.jpg (image file is truncated")
    assert left_out[1:] == [
        "empty.jpg (the file is empty)",
        "link.jpg (not a file)",
        "page.jpg (not an image)",
        "pipe.jpg (not a file)",
    ]


def test_pixel_limit_applies_before_decoding(encode, monkeypatch):
    data = bytearray(encode())
    struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, 60_000, 50_000)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("decoded"))
    with pytest.raises(ValueError, match="50000 x 60000 is past the limit of 100 megapixels"):
        images.check(bytes(data), 100)


def test_listing_is_recursive_and_survives_a_loop(tmp_path):
    for name in ("b.jpg", "a/c/d.JPG", "._b.jpg", ".thumbnails/b.jpg"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "a" / "up").symlink_to(tmp_path)
    (tmp_path / "linked").symlink_to(tmp_path / "a" / "c")
    assert images.list_files(tmp_path) == ["a/c/d.JPG", "b.jpg", "linked/d.JPG"]


def test_generated_images_weigh_what_a_photograph_does():
    assert dimensions(5) == (2592, 1944)
    (data,) = generate_jpegs(1, 5, seed=0)
    assert len(data) == pytest.approx(1.8e6, rel=0.1)
    assert (
        generate_jpegs(2, 0.01, seed=1) == generate_jpegs(2, 0.01, seed=1) != generate_jpegs(2, 0.01, seed=2)
    )
