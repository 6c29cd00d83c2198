"""Generated batches and predictions, with COCO's number of boxes an image and both partial-label rules."""

import torch

from models.detector.boxes import BINS
from models.detector.config import DetectorConfig
from models.detector.data.batch import Batch, Target
from models.detector.decoder import Groups
from models.detector.model import Predictions

CLASSES = 80
MOST_BOXES = 14
SUPPRESS = {8: [2, 3], 9: [4]}
IGNORE_TAGS = {"pallets_annotated": [2, 3, 4]}


def _boxes(*shape: int, generator: torch.Generator) -> torch.Tensor:
    centre, size = torch.rand(2, *shape, 2, generator=generator)
    return torch.cat([0.2 + 0.6 * centre, 0.05 + 0.3 * size], -1)


def targets(images: int, generator: torch.Generator) -> list[Target]:
    """A third of the images have each tag at 0, a third at 1, and a third have none."""
    counts = torch.randint(MOST_BOXES + 1, (images,), generator=generator).tolist()
    return [
        Target(
            torch.randint(CLASSES, (count,), generator=generator),
            _boxes(count, generator=generator),
            dict.fromkeys(IGNORE_TAGS, index % 3) if index % 3 < 2 else {},
        )
        for index, count in enumerate(counts)
    ]


def batch(images: int, side: int, device: torch.device, generator: torch.Generator) -> Batch:
    pixels = torch.randint(256, (images, 3, side, side), dtype=torch.uint8, generator=generator)
    return Batch(pixels.to(device), targets(images, generator))


def predictions(
    config: DetectorConfig, images: int, slots: int, device: torch.device, generator: torch.Generator
) -> Predictions:
    """Leaves that need a gradient. As in a real model, a query's groups nearly agree, and so mostly match."""

    def groups(count: int, queries: int) -> Groups:
        def around(centre: torch.Tensor, spread: float, copies: int) -> torch.Tensor:
            noise = torch.randn(copies, *centre.shape, generator=generator)
            return (centre + spread * noise).to(device).requires_grad_()

        return Groups(
            around(torch.randn(images, queries, config.classes, generator=generator) - 3, 0.3, count),
            around(_boxes(images, queries, generator=generator), 0.01, count),
            around(torch.randn(images, queries, 4, BINS, generator=generator), 0.5, config.layers),
        )

    return Predictions(groups(config.layers + 2, config.queries), groups(config.layers + 1, slots))
