"""The detector's shape and what its criterion is told."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

STRIDE = 32
"""Of the coarsest feature map. An image's sides must be multiples of it."""

WORST_COST = 1e6
"""What a matching cost that is not finite is replaced with."""

ORDINARY = -2
"""The group of the queries that are not for denoising."""

TEMPERATURE = 5.0
"""Of the softmax with which the last decoder layer teaches the others."""


class Stage(NamedTuple):
    middle: int
    channels: int
    blocks: int


@dataclass(frozen=True)
class DetectorConfig:
    """The defaults are D-FINE-S on an HGNetV2-B0 backbone."""

    classes: int = 80
    stem: int = 16
    stages: tuple[Stage, ...] = (Stage(16, 64, 1), Stage(32, 256, 1), Stage(64, 512, 2), Stage(128, 1024, 1))
    block_layers: int = 3
    width: int = 256
    heads: int = 8
    feedforward: int = 1024
    layers: int = 3
    queries: int = 300
    points: tuple[int, int, int] = (3, 6, 3)
    """How many places each head samples on each feature map, finest first."""
    activation: Literal["relu", "silu"] = "relu"
    """In the decoder and the box heads. D-FINE has ReLU and DEIM has SiLU."""

    def __post_init__(self) -> None:
        if self.activation not in ("relu", "silu"):
            raise ValueError(f"activation must be 'relu' or 'silu', not {self.activation!r}")


PRESETS = {
    "full": DetectorConfig(),
    "small": DetectorConfig(
        stages=(Stage(16, 32, 1), Stage(16, 64, 1), Stage(32, 128, 2), Stage(32, 256, 1)),
        block_layers=2,
        width=64,
        heads=4,
        feedforward=256,
        queries=100,
    ),
    "smoke": DetectorConfig(
        stages=(Stage(8, 16, 1), Stage(8, 32, 1), Stage(8, 32, 2), Stage(8, 32, 1)),
        block_layers=1,
        width=32,
        heads=2,
        feedforward=64,
        layers=2,
        queries=20,
    ),
}


@dataclass(frozen=True)
class CriterionConfig:
    classes: int = 80
    loss: Literal["mal", "vfl"] = "mal"
    denoising: int = 100
    """How many positive denoising queries an image gets, rounded down to whole groups."""
    suppress: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Boxes of a key's class are no targets: they mark regions where its classes go unlabelled."""
    ignore_tags: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """An image whose tag is 0 was not labelled for the tag's classes."""

    def __post_init__(self) -> None:
        rules = {
            "suppress": [*self.suppress, *(c for listed in self.suppress.values() for c in listed)],
            "ignore_tags": [c for listed in self.ignore_tags.values() for c in listed],
        }
        for rule, named in rules.items():
            for label in named:
                if not 0 <= label < self.classes:
                    raise ValueError(f"{rule} names class {label}, but classes are 0 to {self.classes - 1}")
