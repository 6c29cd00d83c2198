"""The detector's options."""

import re
from dataclasses import dataclass
from typing import Any, Literal

from stepbench import option
from suites._parts.devices import AUTO_PRECISION
from suites._parts.input.options import InputOptions

Preset = Literal["full", "small", "smoke"]
Loss = Literal["mal", "vfl"]
GRAPH_NEEDS = ("vectorised_criterion", "fused_adamw")


def _switch(what: str) -> Any:
    return option(None, f"{what}; by default only in tuned", workload=False)


@dataclass(frozen=True)
class ModelOptions:
    model: Preset = option("full", "full is D-FINE-S", small="small", smoke="smoke")


@dataclass(frozen=True)
class CriterionOptions(ModelOptions):
    batch_size: int = option(32, "images a step", small=8, smoke=2, minimum=1)
    loss: Loss = option("mal", "the class loss")


@dataclass(frozen=True)
class TrainOptions(InputOptions, CriterionOptions):
    batch_size: int = option(32, "images a step", small=4, smoke=2, minimum=1)
    image_size: int = option(512, "a multiple of 32", small=256, smoke=128, minimum=64, maximum=4096)
    activation: Literal["relu", "silu"] = option("relu", "in the decoder; DEIM has silu")
    multiscale: bool = option(False, "vary a batch's side by up to a quarter")
    feed: Literal["device", "reference", "tuned", "gpu"] = option(
        "device", "batches wait on the device, or come from the loader of this name"
    )
    suppress: tuple[str, ...] | None = option(None, "such as 8:2+3,9:4; by default only on generated data")
    ignore_tags: tuple[str, ...] | None = option(None, "such as pallets_annotated:2+3+4; likewise")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option("auto", AUTO_PRECISION, workload=False)
    debug_nan: bool = option(False, "check the boxes, with a sync at every step", workload=False)
    allow_tf32: bool = option(True, "TF32 for what runs in fp32", workload=False)
    cudnn_benchmark: bool = option(True, "time cuDNN's algorithms in the first step", workload=False)
    channels_last: bool | None = _switch("channels-last feature maps")
    fused_kernels: bool | None = _switch("the model's Triton kernels")
    vectorised_criterion: bool | None = _switch("the tuned criterion")
    fused_adamw: bool | None = _switch("fused AdamW")
    foreach_ema: bool | None = _switch("the tuned EMA")
    cuda_graph: bool | None = _switch("static shapes and CUDA graphs")
    compile_peer: bool = option(False, "torch.compile for transformers; it takes minutes", workload=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size % 32:
            raise ValueError(f"-u image_size={self.image_size}: the detector needs a multiple of 32")
        for need in GRAPH_NEEDS:
            if self.cuda_graph and getattr(self, need) is False:
                raise ValueError(f"-u cuda_graph=true cannot work with -u {need}=false")
        # Reading the rules checks them.
        self.suppress_rules()
        self.tag_rules()

    def suppress_rules(self) -> dict[int, list[int]]:
        rules = _rules("suppress", self.suppress or (), key=r"\d+", example="8:2+3")
        return {int(label): classes for label, classes in rules.items()}

    def tag_rules(self) -> dict[str, list[int]]:
        return _rules("ignore_tags", self.ignore_tags or (), key=r".+", example="pallets_annotated:2+3")


def _rules(name: str, texts: tuple[str, ...], key: str, example: str) -> dict[str, list[int]]:
    """Each text is a `key`, a colon, and classes joined by `+`."""
    rules: dict[str, list[int]] = {}
    for text in texts:
        found = re.fullmatch(rf"({key}):(\d+(?:\+\d+)*)", text)
        if not found:
            raise ValueError(f"-u {name}={text}: expected a rule such as {example}")
        classes = [int(label) for label in found[2].split("+")]
        rules.setdefault(found[1], []).extend(classes)
    return rules
