"""The detector's options, and the trainer and batches that they describe."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import stepbench
from stepbench import option
from suites._input import InputOptions, open_feed

if TYPE_CHECKING:
    import torch

    from models.detector.config import CriterionConfig, DetectorConfig
    from models.detector.data.batch import Batch
    from models.detector.training import Precision, Trainer

Preset = Literal["full", "small", "smoke"]
Loss = Literal["mal", "vfl"]
RESIDENT_BATCHES = 4
_BACKLOG_BURSTS = 5
_GRAPH_NEEDS = ("vectorised_criterion", "fused_adamw")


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
    multiscale: bool = option(False, "vary a batch's side by up to a quarter")
    feed: Literal["device", "reference", "tuned", "gpu"] = option(
        "device", "batches wait on the device, or come from the loader of this name"
    )
    suppress: tuple[str, ...] | None = option(None, "such as 8:2+3,9:4; by default only on generated data")
    ignore_tags: tuple[str, ...] | None = option(None, "such as pallets_annotated:2+3+4; likewise")
    precision: Literal["auto", "bf16", "fp16", "fp32"] = option(
        "auto", "auto is bf16 on a GPU and fp32 on a CPU", workload=False
    )
    debug_nan: bool = option(False, "check the boxes, with a sync at every step", workload=False)
    allow_tf32: bool = option(True, "TF32 for what runs in fp32", workload=False)
    cudnn_benchmark: bool = option(True, "time cuDNN's algorithms in the first step", workload=False)
    channels_last: bool | None = _switch("channels-last feature maps")
    fused_kernels: bool | None = _switch("the model's Triton kernels")
    vectorised_criterion: bool | None = _switch("the tuned criterion")
    fused_adamw: bool | None = _switch("fused AdamW")
    foreach_ema: bool | None = _switch("the tuned EMA")
    cuda_graph: bool | None = _switch("static shapes and CUDA graphs")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.image_size % 32:
            raise ValueError(f"-u image_size={self.image_size}: the detector needs a multiple of 32")
        for need in _GRAPH_NEEDS:
            if self.cuda_graph and getattr(self, need) is False:
                raise ValueError(f"-u cuda_graph=true cannot work with -u {need}=false")
        _rules("suppress", self.suppress or (), r"\d+")
        _rules("ignore_tags", self.ignore_tags or (), r".+")


def _rules(name: str, texts: tuple[str, ...], key: str) -> dict[str, list[int]]:
    rules: dict[str, list[int]] = {}
    for text in texts:
        if not (found := re.fullmatch(rf"({key}):(\d+(?:\+\d+)*)", text)):
            example = "8:2+3" if name == "suppress" else "pallets_annotated:2+3"
            raise ValueError(f"-u {name}={text}: expected a rule such as {example}")
        rules.setdefault(found[1], []).extend(map(int, found[2].split("+")))
    return rules


@dataclass(frozen=True)
class Data:
    batches: Iterator[Batch]
    classes: int
    sides: list[int]
    dtype: torch.dtype
    most_boxes: int
    round: int = 1
    """Steps to time together. Sizes vary and workers deliver in bursts, so one step's time would mislead."""
    backlog: int = 0
    """More batches than a loader can have ready. Those made during the first step would come for free."""
    workload: dict[str, object] = field(default_factory=dict)
    remarks: dict[str, str] = field(default_factory=dict)
    close: Callable[[], None] = lambda: None


def precision(ctx: stepbench.Context[TrainOptions]) -> Precision:
    if ctx.options.precision != "auto":
        return ctx.options.precision
    return "bf16" if ctx.device.type == "cuda" else "fp32"


def set_backend_flags(options: TrainOptions) -> None:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = options.allow_tf32
    torch.backends.cudnn.benchmark = options.cudnn_benchmark


def data(ctx: stepbench.Context[TrainOptions]) -> Data:
    """This rank's batches."""
    import torch

    from models.detector import synthetic
    from models.detector.data.schedule import Schedule

    o = ctx.options
    if o.feed == "device" and o.annotations is None:
        sides = Schedule(o.image_size, o.epochs, o.stg1_epochs_perc, o.multiscale).sizes
        generator = torch.Generator().manual_seed(ctx.seed + ctx.rank)
        cycle = sides if o.multiscale else sides * RESIDENT_BATCHES
        return _resident([synthetic.batch(o.batch_size, side, ctx.device, generator) for side in cycle], 0)

    from models.detector.data.loaders import GpuLoader

    with ExitStack() as cleanup:
        feed = open_feed(ctx, "tuned" if o.feed == "device" else o.feed)
        cleanup.callback(feed.close)
        if o.feed == "device":
            batches = list(itertools.islice(_reading(feed.batches), max(RESIDENT_BATCHES, len(feed.sizes))))
            return replace(_resident(batches, feed.classes), workload=feed.workload, remarks=feed.remarks)
        dtype = torch.float32 if o.feed == "reference" else torch.uint8
        burst = (
            4 * feed.loader.group
            if isinstance(feed.loader, GpuLoader)
            else max(feed.loader.settings.workers, 1)
        )
        return Data(
            _reading(feed.batches),
            feed.classes,
            feed.sizes,
            dtype,
            feed.most_boxes,
            round=burst * math.ceil(len(feed.sizes) / burst),
            backlog=_BACKLOG_BURSTS * burst,
            workload=feed.workload,
            remarks=feed.remarks,
            close=cleanup.pop_all().close,
        )


def _reading(batches: Iterator[Batch]) -> Iterator[Batch]:
    with stepbench.reading_input():
        yield from batches


def _resident(batches: list[Batch], classes: int) -> Data:
    sides = sorted({batch.images.shape[-1] for batch in batches})
    most = max(len(target.labels) for batch in batches for target in batch.targets)
    together = len(batches) if len(sides) > 1 else 1
    return Data(itertools.cycle(batches), classes, sides, batches[0].images.dtype, most, round=together)


def model_config(options: TrainOptions, source: Data) -> DetectorConfig:
    """The preset's 80 classes, or more if the data has more."""
    from models.detector.config import PRESETS
    from models.detector.model import check_image_size

    config = PRESETS[options.model]
    try:
        check_image_size(config, min(source.sides), min(source.sides))
    except ValueError as error:
        raise stepbench.BadInput(f"-u image_size={options.image_size}: {error}") from error
    return replace(config, classes=max(config.classes, source.classes))


def criterion_config(options: TrainOptions, classes: int) -> CriterionConfig:
    from models.detector import synthetic
    from models.detector.config import CriterionConfig

    suppress, ignore_tags = ({}, {}) if options.annotations else (synthetic.SUPPRESS, synthetic.IGNORE_TAGS)
    if options.suppress is not None:
        suppress = {int(key): listed for key, listed in _rules("suppress", options.suppress, r"\d+").items()}
    if options.ignore_tags is not None:
        ignore_tags = _rules("ignore_tags", options.ignore_tags, r".+")
    with stepbench.reading_input():
        return CriterionConfig(classes, options.loss, suppress=suppress, ignore_tags=ignore_tags)


def switches(ctx: stepbench.Context[TrainOptions]) -> dict[str, bool]:
    """Each speed-up as the user set it, or else as the variant has it. A graph brings what it needs."""
    o, tuned = ctx.options, ctx.variant == "tuned"
    chosen = {}
    for name in ("channels_last", "fused_kernels", "foreach_ema", *_GRAPH_NEEDS):
        default = tuned or (name in _GRAPH_NEEDS and bool(o.cuda_graph))
        chosen[name] = default if getattr(o, name) is None else getattr(o, name)
    possible = ctx.device.type == "cuda" and all(chosen[need] for need in _GRAPH_NEEDS)
    return chosen | {"static_shapes": possible and (tuned if o.cuda_graph is None else o.cuda_graph)}


def trainer(ctx: stepbench.Context[TrainOptions], source: Data) -> Trainer:
    """The variant's trainer. Both variants draw the same weights from the same seed."""
    import torch

    from models.detector.captured import CapturedTrainer
    from models.detector.model import Detector
    from models.detector.training import Speedups, Trainer, TrainingConfig

    set_backend_flags(ctx.options)
    config = model_config(ctx.options, source)
    criterion = criterion_config(ctx.options, config.classes)
    training = TrainingConfig(
        precision=precision(ctx), debug_nan=ctx.options.debug_nan, seed=ctx.seed + ctx.rank
    )
    speedups = Speedups(**switches(ctx))
    torch.manual_seed(ctx.seed)
    model = Detector(config).to(ctx.device)
    if speedups.static_shapes and not (ctx.profiling or ctx.shares):
        return CapturedTrainer(model, criterion, training, speedups)
    return Trainer(model, criterion, training, speedups, ctx.mark)
