"""The speed-ups that can be applied to any step from outside, as `-u apply.NAME=VALUE`."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from stepbench.core import options
from stepbench.core.options import option
from stepbench.errors import BadInput

PREFIX = "apply."


@dataclass(frozen=True)
class SpeedUps:
    """Each default leaves the step as it is written."""

    tf32: bool = False
    precision: Literal["bf16", "fp16"] | None = None
    compile: Literal["default", "reduce-overhead"] | None = None
    fused_optimiser: bool = False
    channels_last: bool = False
    cudnn_benchmark: bool = False
    sdpa: bool = False
    attention: Literal["cudnn", "efficient"] | None = None
    liger: bool = False
    checkpointing: bool = False
    workers: int = option(0, minimum=0, maximum=256)
    pin_memory: bool = False
    persistent_workers: bool = False
    survey: bool = False
    """For the recipe: note what the step is made of."""
    perturb: int = 0
    """For the recipe: a seed for other dropout masks and augmentations, and for rounding the weights."""


NAMES = [PREFIX + each.name for each in dataclasses.fields(SpeedUps)]


def among(given: Mapping[str, str]) -> dict[str, str]:
    return {key: text for key, text in given.items() if key in NAMES}


def read(given: Mapping[str, str]) -> SpeedUps:
    """From all that was typed after `-u`."""
    own = {key.removeprefix(PREFIX): text for key, text in among(given).items()}
    try:
        return options.resolve(SpeedUps, "full", own)
    except BadInput as error:
        raise BadInput(str(error).replace("-u ", f"-u {PREFIX}", 1)) from None


@dataclass
class SurveyedLoader:
    site: str
    workers: int
    is_pinned: bool
    is_persistent: bool
    is_stream: bool


@dataclass
class Survey:
    """What a step is made of, which decides the speed-ups that are open to it. A site is `file:line`."""

    framework: Literal["plain", "trainer", "lightning", "accelerate"] = "plain"
    framework_site: str = ""
    """Where the framework gets its settings."""
    has_model: bool = False
    model_site: str = ""
    call_site: str = ""
    precision: str = "float32"
    is_compiled: bool = False
    has_torchs_forward: bool = False
    has_cuda_graphs: bool = False
    has_convolutions: bool = False
    is_channels_last: bool = False
    has_eager_attention: bool = False
    calls_sdpa: bool = False
    has_liger: bool = False
    liger_lacks: str | None = None
    is_checkpointed: bool = False
    blocks: str = ""
    """What checkpointing would recompute."""
    optimiser: str = ""
    optimiser_site: str = ""
    framework_builds_optimiser: bool = False
    can_fuse: bool = False
    is_fused: bool = False
    loader: SurveyedLoader | None = None
    has_tf32: bool = False
    has_cudnn_benchmark: bool = False
    is_before_ampere: bool = False
