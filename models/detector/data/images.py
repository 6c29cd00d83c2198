"""Finding image files, checking them, and reading them with Pillow.

Every reader gives RGB pixels as the file stores them. EXIF orientation is ignored, as it is by COCO's boxes.
"""

import contextlib
import io
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from PIL import ExifTags, Image, UnidentifiedImageError

JPEG_SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif")
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")


@dataclass(frozen=True)
class Checked:
    """A file that decodes."""

    width: int
    height: int
    jpeg: bool
    orientation: int
    """EXIF's: 1 is upright, and 5 to 8 swap width and height in a viewer."""
    checksum: int


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def some(names: Sequence[object], most: int = 5) -> str:
    """The first few of a list, for a message."""
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(str, names[:most])) + rest


def list_files(folder: Path) -> list[str]:
    """The paths below `folder`, sorted, through links, without hidden files such as macOS's `._a.jpg`."""
    if not folder.is_dir():
        raise ValueError(f"{folder}: {'not a folder' if folder.exists() else 'no such folder'}")
    found = []

    def visit(path: Path, prefix: str, above: frozenset[Path]) -> None:
        if (real := path.resolve()) in above:
            return
        with os.scandir(path) as scan:
            entries = [entry for entry in scan if not entry.name.startswith(".")]
        for entry in entries:
            if entry.is_dir():
                visit(Path(entry.path), f"{prefix}{entry.name}/", above | {real})
            else:
                found.append(prefix + entry.name)

    visit(folder, "", frozenset())
    return sorted(found)


def open_image(data: bytes) -> Image.Image:
    """Reads the header only."""
    # `check` has a pixel limit of its own. Pillow's also applies to crops, and so would refuse to crop
    # a zoomed-out 12-megapixel photograph.
    Image.MAX_IMAGE_PIXELS = None
    return Image.open(io.BytesIO(data), formats=_FORMATS)


def read_rgb(data: bytes, reduction: int = 1) -> Image.Image:
    """Decode a file's bytes; a JPEG at 1/`reduction` of its size, where that is 1, 2, 4 or 8."""
    image = open_image(data)
    if reduction > 1:
        image.draft(None, (max(1, image.width // reduction), max(1, image.height // reduction)))
    image.load()
    if image.mode.startswith("I;16"):  # `convert` would clip these at 255
        image = image.point(lambda value: value / 257)
    return image if image.mode == "RGB" else image.convert("RGB")


def is_jpeg(image: Image.Image) -> bool:
    return image.format in ("JPEG", "MPO")  # many cameras append a preview, which makes a JPEG an MPO


def check(data: bytes, max_megapixels: float) -> Checked:
    """Raises ValueError, with the cause, unless the whole image decodes."""
    try:
        image = open_image(data)
        width, height = image.size
        if width * height <= max_megapixels * 1e6:
            read_rgb(data, 8)  # the smallest scale still reads every byte
    except UnidentifiedImageError:
        raise ValueError("not an image" if data else "the file is empty") from None
    except Exception as error:  # Pillow's readers raise many types for a damaged file
        raise ValueError(str(error) or type(error).__name__) from error
    if width * height > max_megapixels * 1e6:
        raise ValueError(f"{width} x {height} is past the limit of {max_megapixels:g} megapixels")
    orientation = 1
    with contextlib.suppress(Exception):  # damaged EXIF data does not harm the pixels
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
    return Checked(width, height, is_jpeg(image), orientation, zlib.crc32(data))


def check_files(
    folder: Path, names: Sequence[str], max_megapixels: float
) -> tuple[dict[str, Checked], list[str]]:
    """The files that decode, and for each of the others its name and why not."""

    def check_file(name: str) -> Checked | str:
        path = folder / name
        try:
            return check(path.read_bytes(), max_megapixels) if path.is_file() else f"{name} (not a file)"
        except OSError as error:
            return f"{name} ({error.strerror})"
        except ValueError as error:
            return f"{name} ({error})"

    names = list(dict.fromkeys(names))
    pool = ThreadPoolExecutor(min(cores(), 16))
    try:
        results = dict(zip(names, pool.map(check_file, names), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    good = {name: result for name, result in results.items() if isinstance(result, Checked)}
    return good, [result for result in results.values() if isinstance(result, str)]
