"""MicroPLLM's training step. See docs/micropllm.md."""

import stepbench
from suites._parts.micropllm import switches, training
from suites._parts.micropllm.options import Options
from suites._parts.parallel import parallel
from suites._parts.tokens import token_batches


@stepbench.benchmark(
    unit="tok",
    variants=["reference", "stock", "tuned"],
    options=Options,
    unavailable=training.unavailable,
    switches=switches.SWITCHES,
)
def train(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """One optimiser step of a small language model, from reading tokens to AdamW."""
    batches, digest = token_batches(ctx)
    steps = training.Training(ctx)

    def run() -> object:
        ctx.mark("data")
        return steps.step(next(batches))

    tokens = ctx.options.tokens_per_step
    return stepbench.Step(
        run=run,
        items=tokens,
        flops=tokens * training.config(ctx.options).flops_per_token,
        precision=training.product_precision(ctx),
        workload={"tokens": digest},
        metrics=steps.remarks,
        parallel=parallel(steps.trainer, batches),
    )
