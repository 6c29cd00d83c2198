"""The trainer that the detector's variant and options describe."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import stepbench
from suites._parts.detector.data import Data
from suites._parts.detector.options import GRAPH_NEEDS, TrainOptions
from suites._parts.devices import no_triton, precision

if TYPE_CHECKING:
    from models.detector.config import CriterionConfig, DetectorConfig
    from models.detector.training import Trainer


def unavailable(ctx: stepbench.Context[TrainOptions]) -> str | None:
    if ctx.variant == "transformers":
        return stepbench.missing("transformers")
    for name in ("cuda_graph", "fused_kernels"):
        if getattr(ctx.options, name) and ctx.device.type != "cuda":
            return f"{name} needs a CUDA device"
    chosen = switches(ctx)
    if chosen["fused_kernels"] or chosen["vectorised_criterion"]:
        return no_triton(ctx)
    return None


def set_backend_flags(options: TrainOptions) -> None:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = options.allow_tf32
    torch.backends.cudnn.allow_tf32 = options.allow_tf32
    torch.backends.cudnn.benchmark = options.cudnn_benchmark


def model_config(options: TrainOptions, source: Data) -> DetectorConfig:
    """The preset's 80 classes, or more if the data has more."""
    from models.detector.config import PRESETS
    from models.detector.model import check_image_size

    config = PRESETS[options.model]
    try:
        check_image_size(config, min(source.sides), min(source.sides))
    except ValueError as error:
        raise stepbench.BadInput(f"-u image_size={options.image_size}: {error}") from error
    return replace(config, classes=max(config.classes, source.classes), activation=options.activation)


def criterion_config(options: TrainOptions, classes: int) -> CriterionConfig:
    from models.detector import synthetic
    from models.detector.config import CriterionConfig

    suppress, ignore_tags = options.suppress_rules(), options.tag_rules()
    generated = options.annotations is None
    if generated and options.suppress is None:
        suppress = synthetic.SUPPRESS
    if generated and options.ignore_tags is None:
        ignore_tags = synthetic.IGNORE_TAGS
    with stepbench.reading_input():
        return CriterionConfig(classes, options.loss, suppress=suppress, ignore_tags=ignore_tags)


def switches(ctx: stepbench.Context[TrainOptions]) -> dict[str, bool]:
    """Each speed-up as the user set it, or else as the variant has it. A graph brings what it needs."""
    tuned = ctx.variant == "tuned"

    def choose(name: str, default: bool) -> bool:
        given = getattr(ctx.options, name)
        return default if given is None else given

    chosen = {name: choose(name, tuned) for name in ("channels_last", "fused_kernels", "foreach_ema")}
    for name in GRAPH_NEEDS:
        chosen[name] = choose(name, tuned or bool(ctx.options.cuda_graph))
    can_capture = ctx.device.type == "cuda" and all(chosen[name] for name in GRAPH_NEEDS)
    chosen["static_shapes"] = can_capture and choose("cuda_graph", tuned)
    return chosen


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
    if speedups.static_shapes and not ctx.profiling:
        return CapturedTrainer(model, criterion, training, speedups)
    return Trainer(model, criterion, training, speedups, ctx.mark)
