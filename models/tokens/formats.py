"""Where the ids lie in a token file: nanoGPT, llm.c, NumPy and Megatron. Only headers are read."""

import codecs
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HEAD_BYTES = 4096
_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_OTHER_FILES = {
    rb"PK\x03\x04": "a zip archive, such as a checkpoint or an .npz file",
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|\xfd7zXZ|BZh\d1AY": "compressed data",
    rb"\x80[\x04\x05]\x95|\x80\x02\x8a\x0a|\x80[\x02\x03](cnumpy|[]}]q\0)": "a pickle",
    rb"PAR1|ARROW1|\xff{4}|\x89HDF": "a Parquet, Arrow or HDF5 table",
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a": "an image",
    rb'GGUF|.{4}\0{4}\{"': "a model's weights",
    rb"%PDF-": "a PDF document",
    rb"\x7fELF": "a program",
    rb"version https://git-lfs": "a Git LFS pointer (run git lfs pull)",
}


@dataclass(frozen=True)
class Shard:
    path: Path
    dtype: np.dtype[Any]
    offset: int
    count: int

    def map(self) -> NDArray[Any]:
        try:
            return np.asarray(np.memmap(self.path, self.dtype, "r", self.offset, (self.count,)))
        except ValueError as error:
            raise ValueError(f"{self.path}: cut short since it was opened") from error


def find_shards(path: Path) -> list[Shard]:
    """The file at `path`, or a folder's .bin and .npy files with shard_2 before shard_10."""
    if not path.is_dir():
        return [_shard(path.with_suffix(".bin") if path.suffix == ".idx" and path.exists() else path)]
    files = [f for f in path.iterdir() if f.suffix.lower() in (".bin", ".npy") and f.name[0] != "."]
    if not files:
        raise ValueError(f"{path}: the folder holds no .bin or .npy file")
    files.sort(key=lambda f: (re.sub(r"\d+", lambda number: number[0].zfill(20), f.name), f.name))
    return [_shard(file) for file in files]


def _shard(path: Path) -> Shard:
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or folder")
    if not path.is_file():
        raise ValueError(f"{path}: not a regular file, so it cannot be memory-mapped")
    try:
        shard = _recognise(path)
        held, extra = divmod(path.stat().st_size - shard.offset, shard.dtype.itemsize)
        if held < shard.count:
            raise ValueError(f"cut short: it should hold {shard.count:,} tokens and holds {held:,}")
        if extra:
            raise ValueError(f"cut short: it ends in the middle of a {shard.dtype.name} token")
        if held > shard.count:
            raise ValueError(f"its header counts {shard.count:,} tokens, but it holds {held:,}")
        if not held:
            raise ValueError("empty: it holds no tokens")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    return shard


def _recognise(path: Path) -> Shard:
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if not head:
        raise ValueError("the file is empty")
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        return _numpy(path)
    magic = int.from_bytes(head[:4], "little")
    if magic == _LLMC_EVALUATION:
        raise ValueError("not tokens: it is an llm.c evaluation file")
    if any(magic == known for known, _ in _LLMC_TYPES):
        return _llmc(path, head)
    if path.with_suffix(".idx").is_file():
        return _megatron(path, path.with_suffix(".idx"))
    _refuse_other_content(head)
    if path.suffix.lower() == ".npy":
        raise ValueError("not tokens: it is named .npy but has no NumPy header")
    return Shard(path, np.dtype("<u2"), 0, path.stat().st_size // 2)


def _numpy(path: Path) -> Shard:
    npy = np.lib.format
    with path.open("rb") as file:
        try:
            first_version = npy.read_magic(file) == (1, 0)
            read_header = npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0
            shape, by_columns, dtype = read_header(file)
        except (ValueError, SyntaxError, TokenError) as error:
            raise ValueError("its NumPy header is cut short or damaged") from error
        if dtype.kind not in "iu":
            raise ValueError(f"not tokens: it holds {dtype} values, not integers")
        if by_columns:
            raise ValueError("the array is stored by columns; save numpy.ascontiguousarray of it")
        return Shard(path, dtype, file.tell(), math.prod(shape))


def _llmc(path: Path, head: bytes) -> Shard:
    if len(head) < _LLMC_HEADER_BYTES:
        raise ValueError("cut short inside its llm.c header")
    magic, version, count = struct.unpack_from("<iiI", head)
    if (magic, version) not in _LLMC_TYPES:
        raise ValueError(f"its llm.c header has the unknown version {version}")
    return Shard(path, np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES, count)


def _megatron(path: Path, index: Path) -> Shard:
    with index.open("rb") as file:
        if file.read(len(_MEGATRON_MAGIC)) != _MEGATRON_MAGIC:
            raise ValueError(f"{index.name} beside it is not a Megatron index")
        if len(fields := file.read(9)) < 9:
            raise ValueError(f"its index {index.name} is cut short")
        version, code = struct.unpack("<QB", fields)
        if version != 1:
            raise ValueError(f"its index {index.name} has the unknown version {version}")
        if code not in _MEGATRON_TYPES:
            raise ValueError(f"not tokens: its index {index.name} gives type code {code}, no integer type")
        dtype = np.dtype(_MEGATRON_TYPES[code])
        count = path.stat().st_size // dtype.itemsize
        # Two counts follow, then each sequence's int32 length, then each one's int64 byte offset. They are
        # not needed for reading, but the last sequence tells how long the data should be.
        sequences, table = int.from_bytes(file.read(8), "little"), file.tell() + 8
        if sequences and index.stat().st_size >= table + 12 * sequences:
            file.seek(table + 4 * (sequences - 1))
            length = int.from_bytes(file.read(4), "little")
            file.seek(table + 12 * sequences - 8)
            count = max(count, int.from_bytes(file.read(8), "little") // dtype.itemsize + length)
    return Shard(path, dtype, 0, count)


def _refuse_other_content(head: bytes) -> None:
    """With no header to go by, any bytes pass for uint16 ids: ASCII text even fits the vocabulary."""
    for signature, kind in _OTHER_FILES.items():
        if re.match(signature, head, re.DOTALL):
            raise ValueError(f"not tokens: it looks like {kind}")
    if _is_text(head):
        raise ValueError("not tokens: it looks like text, which needs tokenising first")
    halves = np.frombuffer(head, "<u2", len(head) // 2)
    if len(halves) >= 16 and halves[1::2].max() < 4 <= halves[::2].max():
        raise ValueError("its ids look wider than 16 bits, but no header or .idx says so; save them as .npy")


def _is_text(head: bytes) -> bool:
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return True
    # Small ids are the common ones, and their high bytes are control characters.
    if re.search(rb"[\x00-\x08\x0e-\x19]", head):
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:  # text in a legacy code page is still mostly ASCII
        return sum(byte < 128 for byte in head) > 0.9 * len(head)
    return True
