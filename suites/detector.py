"""D-FINE-S: its training step, and the criterion and the EMA alone. See docs/detector.md."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import TYPE_CHECKING

import stepbench
from suites import _detector, _detector_ddp, _detector_switches
from suites._detector import CriterionOptions, Data, ModelOptions, TrainOptions

if TYPE_CHECKING:
    from models.detector.data.batch import Batch

Metrics = dict[str, float | str]
Training = tuple[Callable[["Batch"], object], Callable[[], Metrics], stepbench.Parallel | None]


def _cannot_train(ctx: stepbench.Context[TrainOptions]) -> str | None:
    if ctx.variant == "transformers":
        return stepbench.missing("transformers")
    if ctx.device.type != "cuda":
        needed = [name for name in ("cuda_graph", "fused_kernels") if getattr(ctx.options, name)]
        return f"{needed[0]} needs a CUDA device" if needed else None
    chosen = _detector.switches(ctx)
    return stepbench.missing("triton") if chosen["fused_kernels"] or chosen["vectorised_criterion"] else None


# Queries are chosen by rank and matched by cost, so a difference in the last bit can move the loss this far.
@stepbench.benchmark(
    unit="img",
    variants=["reference", "tuned", "transformers"],
    options=TrainOptions,
    unavailable=_cannot_train,
    tolerance=0.03,
    switches=_detector_switches.SWITCHES,
)
def train(ctx: stepbench.Context[TrainOptions]) -> stepbench.Step:
    """One step of the detector: forward, criterion, backward, clipping, AdamW and the EMA."""
    source = _detector.data(ctx)
    with ExitStack() as cleanup:
        cleanup.callback(source.close)
        step, metrics, parallel = _peer(ctx, source) if ctx.variant == "transformers" else _ours(ctx, source)
        close = cleanup.pop_all().close

    backlog = itertools.islice(source.batches, source.backlog)

    def run() -> object:
        for _ in range(source.round):
            ctx.mark("data")
            loss = step(next(source.batches))
        deque(backlog, maxlen=0)  # which leaves nothing to drop after the first call
        return loss

    timed_together = {"steps in each timed call": source.round} if source.round > 1 else {}

    return stepbench.Step(
        run=run,
        items=ctx.options.batch_size * source.round,
        workload=source.workload,
        metrics=lambda: {**source.remarks, **timed_together, **metrics()},
        close=close,
        parallel=parallel,
    )


def _ours(ctx: stepbench.Context[TrainOptions], source: Data) -> Training:
    from models.detector.captured import CapturedTrainer, Shape
    from models.detector.divergence import Diverged
    from models.detector.targets import bucket

    trainer = _detector.trainer(ctx, source)
    captured = trainer if isinstance(trainer, CapturedTrainer) else None
    shapes = {
        Shape((ctx.options.batch_size, 3, side, side), source.dtype, capacity)
        for side in source.sides
        for capacity in {bucket(boxes) for boxes in range(source.most_boxes + 1)}
    }

    def step(batch: Batch) -> object:
        if captured and not captured.graphs:
            captured.capture(shapes)  # all in the first step, whose time is reported apart
        try:
            loss = trainer.step(batch)
        except Diverged as error:
            raise stepbench.StepError(str(error)) from error
        if captured and len(captured.graphs) > len(shapes):
            raise stepbench.StepError(f"a graph was captured in mid-run, for {set(captured.graphs) - shapes}")
        return loss

    def metrics() -> Metrics:
        found: Metrics = {}
        if captured:
            found["graphs"] = len(captured.graphs)
        elif trainer.speedups.static_shapes:
            why = "a graph hides its stages" if ctx.profiling else "ranks would capture at different steps"
            found["graphs"] = f"none: run uncaptured, as {why}"
        if trainer.scaler.is_enabled():
            found["steps skipped by the scaler"] = f"{trainer.skipped_steps()} of {trainer.steps}"
        return found

    return step, metrics, _detector_ddp.parallel(ctx, trainer, source.batches)


def _peer(ctx: stepbench.Context[TrainOptions], source: Data) -> Training:
    from models.detector.training import TrainingConfig
    from suites._detector_peer import peer_step

    _detector.set_backend_flags(ctx.options)
    config = _detector.model_config(ctx.options, source)
    training = TrainingConfig(precision=_detector.precision(ctx))
    step = peer_step(config, training, ctx.device, bool(ctx.options.channels_last), ctx.mark)
    return step, lambda: {"note": "its own loss, with no matching union, and no EMA"}, None


def _no_solver(ctx: stepbench.Context[CriterionOptions]) -> str | None:
    return stepbench.missing("triton") if ctx.variant == "tuned" and ctx.device.type == "cuda" else None


@stepbench.benchmark(
    unit="img",
    variants=["reference", "tuned"],
    options=CriterionOptions,
    unavailable=_no_solver,
    tolerance=1e-5,
)
def criterion(ctx: stepbench.Context[CriterionOptions]) -> stepbench.Step:
    """Matching, all the losses and their gradients, starting from targets on the host."""
    import torch

    from models.detector import synthetic
    from models.detector.config import PRESETS, CriterionConfig
    from models.detector.criterion import reference, terms, tuned
    from models.detector.targets import pad_targets

    o, generator = ctx.options, torch.Generator().manual_seed(ctx.seed)
    config = CriterionConfig(loss=o.loss, suppress=synthetic.SUPPRESS, ignore_tags=synthetic.IGNORE_TAGS)
    targets = synthetic.targets(o.batch_size, generator)
    slots = len(pad_targets(targets, config).slot_groups)
    predictions = synthetic.predictions(PRESETS[o.model], o.batch_size, slots, ctx.device, generator)

    def run() -> object:
        ctx.mark("criterion")
        if ctx.variant == "tuned":
            losses = tuned.criterion(predictions, pad_targets(targets, config).to(ctx.device), config)
        else:
            losses = reference.criterion(predictions, targets, config)
        loss = terms.total(losses)
        ctx.mark("backward")
        torch.autograd.grad(loss, list(itertools.chain(*predictions)))
        return loss.detach()

    return stepbench.Step(run=run, items=o.batch_size)


@stepbench.benchmark(unit="update", variants=["reference", "tuned"], options=ModelOptions)
def ema(ctx: stepbench.Context[ModelOptions]) -> stepbench.Step:
    """One update of the moving average of the detector's weights and statistics."""
    from models.detector.config import PRESETS
    from models.detector.ema import ForeachEMA, LoopEMA
    from models.detector.model import Detector

    # Two models, far enough into a run that the average takes many updates to reach the second.
    earlier, model = (Detector(PRESETS[ctx.options.model]).to(ctx.device) for _ in range(2))
    average = (ForeachEMA if ctx.variant == "tuned" else LoopEMA)(earlier)
    average.updates = 10_000
    weight = average.module.get_parameter("backbone.stem.entry.conv.weight")

    def run() -> object:
        ctx.mark("EMA")
        average.update(model)
        return weight[0, 0, 0, 0]

    return stepbench.Step(run=run)
