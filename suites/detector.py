"""D-FINE-S: its training step, and the criterion and the EMA alone. See docs/detector.md."""

import stepbench
from suites._parts.detector import steps, switches, training
from suites._parts.detector.data import open_data
from suites._parts.detector.options import CriterionOptions, ModelOptions, TrainOptions
from suites._parts.devices import no_triton, precision


# Queries are chosen by rank and matched by cost, so a difference in the last bit can move the loss this far.
@stepbench.benchmark(
    unit="img",
    variants=["reference", "tuned", "transformers"],
    options=TrainOptions,
    unavailable=training.unavailable,
    tolerance=0.03,
    switches=switches.SWITCHES,
)
def train(ctx: stepbench.Context[TrainOptions]) -> stepbench.Step:
    """One step of the detector: forward, criterion, backward, clipping, AdamW and the EMA."""
    source = open_data(ctx)
    try:
        step = steps.build(ctx, source)
    except BaseException:
        source.close()
        raise

    def run() -> object:
        for _ in range(source.round):
            ctx.mark("data")
            loss = step.train_on(next(source.batches))
        return loss

    def metrics() -> steps.Metrics:
        found: steps.Metrics = dict(source.remarks)
        if source.round > 1:
            found["steps in each timed call"] = source.round
        return found | step.metrics()

    return stepbench.Step(
        run=run,
        items=ctx.options.batch_size * source.round,
        precision=precision(ctx),
        workload=source.workload,
        metrics=metrics,
        close=source.close,
        parallel=step.parallel,
    )


def _no_solver(ctx: stepbench.Context[CriterionOptions]) -> str | None:
    if ctx.variant == "tuned":
        return no_triton(ctx)
    return None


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
    from models.detector.targets import pad_targets
    from suites._parts.detector.criterion import Captured, eager

    o, generator = ctx.options, torch.Generator().manual_seed(ctx.seed)
    config = CriterionConfig(loss=o.loss, suppress=synthetic.SUPPRESS, ignore_tags=synthetic.IGNORE_TAGS)
    targets = synthetic.targets(o.batch_size, generator)
    slots = len(pad_targets(targets, config).slot_groups)
    predictions = synthetic.predictions(PRESETS[o.model], o.batch_size, slots, ctx.device, generator)

    run = eager(ctx.variant, predictions, config, ctx.mark)
    if ctx.variant == "tuned" and ctx.device.type == "cuda" and not ctx.profiling:
        run = Captured(predictions, config, targets)
    return stepbench.Step(run=lambda: run(targets), items=o.batch_size)


@stepbench.benchmark(unit="update", variants=["reference", "tuned"], options=ModelOptions)
def ema(ctx: stepbench.Context[ModelOptions]) -> stepbench.Step:
    """One update of the moving average of the detector's weights and statistics."""
    from models.detector.config import PRESETS
    from models.detector.ema import LoopEMA, StaticEMA
    from models.detector.model import Detector

    # Two models, far enough into a run that the average takes many updates to reach the second.
    earlier, model = (Detector(PRESETS[ctx.options.model]).to(ctx.device) for _ in range(2))
    kind = StaticEMA if ctx.variant == "tuned" else LoopEMA
    average = kind(earlier)
    average.updates = 10_000
    weight = average.module.get_parameter("backbone.stem.entry.conv.weight")

    def run() -> object:
        ctx.mark("EMA")
        average.update(model)
        return weight[0, 0, 0, 0]

    return stepbench.Step(run=run)
