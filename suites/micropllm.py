"""MicroPLLM's training step. See docs/micropllm.md."""

import os
import shutil

import stepbench
from suites import _micropllm, _micropllm_ddp, _micropllm_switches
from suites._micropllm import Options


def _no_compiler(ctx: stepbench.Context[Options]) -> str | None:
    compiled = ctx.options.compile != "off"
    if (ctx.variant == "stock" or compiled) and ctx.device.type == "cpu":
        compiler = os.environ.get("CXX", "g++")
        if not shutil.which(compiler):
            return f"torch.compile needs a C++ compiler, and {compiler} was not found (install it or set CXX)"
    if (ctx.variant != "reference" or compiled) and ctx.device.type == "cuda":
        compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
        if not any(map(shutil.which, compilers)):
            return f"Triton needs a C compiler, and {compilers[0]} was not found (install it or set CC)"
        return None if ctx.variant == "tuned" else stepbench.missing("triton")
    return None


@stepbench.benchmark(
    unit="tok",
    variants=["reference", "stock", "tuned"],
    options=Options,
    unavailable=lambda ctx: _micropllm_switches.unavailable(ctx) or _no_compiler(ctx),
    switches=_micropllm_switches.SWITCHES,
)
def train(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """One optimiser step of a small language model, from reading tokens to AdamW."""
    batches, digest = _micropllm_ddp.data(ctx)
    trainer = _micropllm.trainer(ctx, graphs=not ctx.profiling)

    def run() -> object:
        ctx.mark("data")
        return trainer.step(next(batches))

    tokens = ctx.options.tokens_per_step
    return stepbench.Step(
        run=run,
        items=tokens,
        flops=tokens * trainer.model.config.flops_per_token,
        precision=_micropllm_switches.peak(ctx, _micropllm.precision(ctx)),
        workload={"tokens": digest},
        metrics=trainer.remarks,
        parallel=_micropllm_ddp.parallel(trainer, batches),
    )
