"""A proxy for Leire, a recursive language model. See docs/leire.md."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, cast

import stepbench
from stepbench import option
from suites._parts.devices import dtype_of, no_compiler
from suites._parts.parallel import parallel
from suites._parts.tokens import (
    LARGEST_VOCABULARY,
    LAST_MICRO_BATCH,
    TokenType,
    sequences_a_step,
    token_batches,
)

if TYPE_CHECKING:
    from models.leire.model import Recursive, Transformer
    from models.leire.training import LeireTrainer
    from models.micropllm.model import Config


@dataclass(frozen=True)
class Options:
    model: Literal["proxy", "344m", "small", "smoke"] = option(
        "proxy", "proxy has 50M parameters", small="small", smoke="smoke"
    )
    tokens: Path | None = option(None, "a token file or a folder of shards; generated tokens if none")
    token_type: TokenType | None = option(None, "of files with no header; uint16 if none", workload=False)
    vocab_size: int = option(32_768, "ids must be below this", minimum=2, maximum=LARGEST_VOCABULARY)
    context: int = option(1024, "tokens a sequence", small=24, smoke=12, minimum=1)
    micro_batch: int = option(16, "sequences a micro-batch", small=1, minimum=1)
    accum: int = option(2, "micro-batches a step", minimum=1)
    precision: Literal["auto", "fp16", "bf16", "fp32"] = option(
        "auto", "auto is fp16 on a GPU and bf16 on a CPU"
    )
    loss_scale: float = option(2.0**14, "where fp16's gradient scaler starts", minimum=1, maximum=1e38)
    checkpointing: bool = option(False, "recompute each block in the backward pass", workload=False)
    compile_on_cpu: bool = option(False, "run stock and tuned there too", workload=False)
    last_micro_batch: int | None = option(None, LAST_MICRO_BATCH, minimum=1, workload=False)


def _skips(skipped: list[bool]) -> str:
    # The timed steps are the last ones.
    recent = skipped[len(skipped) // 2 :]
    if 2 * sum(recent) >= len(recent):
        raise stepbench.StepError(
            f"the scaler skipped {sum(recent)} of the last {len(recent)} steps, so the time is not that of "
            "a full step: lower -u loss_scale, or raise --warmup"
        )
    report = f"{sum(skipped)} of {len(skipped)}"
    numbers = [str(number) for number, skip in enumerate(skipped, 1) if skip]
    if numbers:
        report += f" (step {', '.join(numbers)}: no update)"
    return report


def _precision(ctx: stepbench.Context[Options]) -> str:
    if ctx.options.precision != "auto":
        return ctx.options.precision
    return "fp16" if ctx.device.type == "cuda" else "bf16"


def _unavailable(ctx: stepbench.Context[Options]) -> str | None:
    if ctx.variant not in ("stock", "tuned"):
        return None
    if ctx.device.type == "cpu" and not ctx.options.compile_on_cpu:
        return "compiling it for a CPU takes a minute or more; -u compile_on_cpu=true runs it"
    return no_compiler(ctx, _precision(ctx))


def _model(ctx: stepbench.Context[Options], config: Config) -> Transformer:
    from models.leire import model as leire

    if ctx.variant == "baseline":
        return leire.Transformer(leire.unrolled(config), checkpointed=ctx.options.checkpointing)
    kinds = {"dense": leire.Dense, "tuned": leire.ChunkedGather}
    return kinds.get(ctx.variant or "dense", leire.Gather)(config, checkpointed=ctx.options.checkpointing)


def _trainer(ctx: stepbench.Context[Options], model: Transformer) -> LeireTrainer:
    from models.leire.training import LeireTrainer, StockTrainer, TunedTrainer

    model.to(ctx.device)
    settings = dtype_of(_precision(ctx)), ctx.mark, ctx.options.loss_scale
    graphs = not ctx.profiling  # a graph hides its stages
    if ctx.variant == "stock":
        return StockTrainer(model, *settings, graphs=graphs)
    if ctx.variant == "tuned":
        return TunedTrainer(cast("Recursive", model), *settings, graphs=graphs)
    return LeireTrainer(model, *settings)


# Tokens are routed by rank, so a difference in the last bit can send another token through the stack.
@stepbench.benchmark(
    unit="tok",
    variants=["dense", "gather", "stock", "tuned", "baseline"],
    options=Options,
    unavailable=_unavailable,
    tolerance=1e-3,
)
def train(ctx: stepbench.Context[Options]) -> stepbench.Step:
    """One optimiser step of a mixture of recursions, or of an ordinary transformer as deep."""
    from models.leire.model import PRESETS, flops_per_token

    o = ctx.options
    batches, digest = token_batches(ctx)
    config = replace(PRESETS[o.model], vocab_size=o.vocab_size, context=o.context)
    model = _model(ctx, config)
    trainer = _trainer(ctx, model)
    flops = flops_per_token(config)
    if ctx.variant == "baseline":
        flops = model.config.flops_per_token

    def run() -> object:
        ctx.mark("data")
        return trainer.step(next(batches))

    def metrics() -> dict[str, float | str]:
        found: dict[str, float | str] = {"parameters": sum(p.numel() for p in model.parameters())}
        if trainer.scaler.is_enabled():
            found["steps skipped by the scaler"] = _skips(trainer.skipped)
        return found

    tokens = sequences_a_step(o) * o.context
    return stepbench.Step(
        run=run,
        items=tokens,
        flops=tokens * flops,
        precision=_precision(ctx),
        workload={"tokens": digest},
        metrics=metrics,
        parallel=parallel(trainer, batches),
    )
