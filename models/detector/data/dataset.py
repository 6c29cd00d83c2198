"""What a loader's workers run: the datasets and the collate functions."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torchvision.transforms import v2

from models.detector.data.batch import Batch, Target
from models.detector.data.images import read_rgb
from models.detector.data.render_pillow import render_pillow
from models.detector.data.schedule import Schedule
from models.detector.data.table import Row, Table
from models.detector.data.transforms import Plan, Transforms, seeded

T = TypeVar("T")


class Draw(NamedTuple):
    """A request for one image. It alone decides the augmentation, whichever worker gets it."""

    row: int
    batch: int
    slot: int
    """The image's place in the batch, counted over all ranks."""


@dataclass(frozen=True)
class Sample(Generic[T]):
    content: T
    target: Target
    batch: int


class _Augmented(Dataset[Sample[T]]):
    def __init__(self, table: Table, schedule: Schedule, *, training: bool, seed: int) -> None:
        self.table, self.schedule, self.seed = table, schedule, seed
        self.transforms = Transforms(schedule.size, training=training)

    def __getitem__(self, draw: Draw) -> Sample[T]:
        row = self.table[draw.row]
        seed = random.Random(f"{self.seed} {self.schedule.epoch} {draw.batch} {draw.slot}").getrandbits(32)
        with seeded(seed):
            content, labels, boxes = self._augment(row, self.schedule.heavy)
        return Sample(content, Target(labels, boxes, row.tags), draw.batch)

    def _augment(self, row: Row, heavy: bool) -> tuple[T, Tensor, Tensor]:
        raise NotImplementedError


class Images(_Augmented[Tensor]):
    """Images that went through torchvision's pipeline."""

    def _augment(self, row: Row, heavy: bool) -> tuple[Tensor, Tensor, Tensor]:
        return self.transforms.apply(read_rgb(row.path.read_bytes()), row.labels, row.boxes, heavy)


class RenderedImages(_Augmented[Tensor]):
    """The same images, made from their plans."""

    def _augment(self, row: Row, heavy: bool) -> tuple[Tensor, Tensor, Tensor]:
        plan, labels, boxes = self.transforms.plan(row.width, row.height, row.labels, row.boxes, heavy)
        return render_pillow(read_rgb(row.path.read_bytes()), plan, self.transforms.size), labels, boxes


class Plans(_Augmented[tuple[Path, Plan]]):
    """Each image's file and what to do with it. No pixel is read."""

    def _augment(self, row: Row, heavy: bool) -> tuple[tuple[Path, Plan], Tensor, Tensor]:
        plan, labels, boxes = self.transforms.plan(row.width, row.height, row.labels, row.boxes, heavy)
        return (row.path, plan), labels, boxes


@dataclass(frozen=True)
class PlannedBatch:
    paths: list[Path]
    plans: list[Plan]
    side: int
    targets: list[Target]


@dataclass(frozen=True, kw_only=True)
class Collate:
    """Collate functions that give each training batch its size for multi-scale."""

    schedule: Schedule
    training: bool
    seed: int

    def _side(self, batch: int) -> int:
        return self.schedule.batch_side(self.seed, batch) if self.training else self.schedule.size

    def uint8(self, samples: Sequence[Sample[Tensor]]) -> Batch:
        side = self._side(samples[0].batch)
        images = torch.stack([v2.functional.resize(sample.content, [side, side]) for sample in samples])
        return Batch(images.contiguous(), [sample.target for sample in samples])

    def float32(self, samples: Sequence[Sample[Tensor]]) -> Batch:
        batch = self.uint8(samples)
        return Batch(batch.images / 255, batch.targets)

    def plans(self, samples: Sequence[Sample[tuple[Path, Plan]]]) -> PlannedBatch:
        paths, plans = map(list, zip(*(sample.content for sample in samples), strict=True))
        return PlannedBatch(paths, plans, self._side(samples[0].batch), [sample.target for sample in samples])
