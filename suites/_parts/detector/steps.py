"""What `detector/train` does with a batch, in our trainers and in the peer."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import stepbench
from suites._parts.detector import ddp, training
from suites._parts.detector.data import Data
from suites._parts.detector.options import TrainOptions
from suites._parts.devices import precision

if TYPE_CHECKING:
    from models.detector.data.batch import Batch

Metrics = dict[str, float | str]


@dataclass(frozen=True)
class BatchStep:
    train_on: Callable[[Batch], object]
    metrics: Callable[[], Metrics]
    parallel: stepbench.Parallel | None = None


def build(ctx: stepbench.Context[TrainOptions], source: Data) -> BatchStep:
    if ctx.variant == "transformers":
        return _peer(ctx, source)
    return _ours(ctx, source)


def _ours(ctx: stepbench.Context[TrainOptions], source: Data) -> BatchStep:
    from models.detector.captured import CapturedTrainer, Shape
    from models.detector.divergence import Diverged
    from models.detector.targets import bucket

    trainer = training.trainer(ctx, source)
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
            found["graphs"] = "none: run uncaptured, as a graph hides its stages"
        if trainer.scaler.is_enabled():
            found["steps skipped by the scaler"] = f"{trainer.skipped_steps()} of {trainer.steps}"
        return found

    return BatchStep(step, metrics, ddp.parallel(ctx, trainer, source.batches))


def _peer(ctx: stepbench.Context[TrainOptions], source: Data) -> BatchStep:
    from models.detector.training import TrainingConfig
    from suites._parts.detector.peer import peer_step

    training.set_backend_flags(ctx.options)
    config = training.model_config(ctx.options, source)
    settings = TrainingConfig(precision=precision(ctx))
    step = peer_step(config, settings, ctx.device, ctx.options, ctx.mark)
    return BatchStep(step, lambda: {"note": "its own loss, with no matching union, and no EMA"})
