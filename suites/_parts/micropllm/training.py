"""The trainer that MicroPLLM's variant and options describe."""

from __future__ import annotations

from dataclasses import fields
from typing import TYPE_CHECKING

import stepbench
from suites._parts.devices import dtype_of, no_compiler, precision
from suites._parts.micropllm import switches
from suites._parts.micropllm.options import Options

if TYPE_CHECKING:
    from torch import Tensor

    from models.micropllm.model import Config
    from models.runtime.training import Batch, Trainer


def unavailable(ctx: stepbench.Context[Options]) -> str | None:
    reason = switches.unavailable(ctx)
    if reason:
        return reason
    if ctx.variant == "tuned":
        return _no_path(ctx)
    if ctx.variant == "stock" or ctx.options.compile != "off":
        return no_compiler(ctx, precision(ctx))
    return None


def _in_fp8(ctx: stepbench.Context[Options]) -> bool:
    return ctx.options.precision == "fp8" and ctx.variant == "tuned"


def _no_path(ctx: stepbench.Context[Options]) -> str | None:
    from models.micropllm.tuned.fp8 import fp8_lack
    from models.runtime.compilers import launcher_lacks

    if _in_fp8(ctx):
        lack = fp8_lack(config(ctx.options), ctx.device, dtype_of(precision(ctx)))
        if lack:
            return f"FP8 products need {lack}"
    if ctx.options.kernels != "auto":
        return _obstacles(ctx).get(ctx.options.kernels)
    if ctx.device.type == "cuda":
        # Whatever else is missing, the step takes the next path. This one is quickly mended.
        lack = launcher_lacks()
        if lack:
            return f"Triton needs {lack}"
    return None


def _obstacles(ctx: stepbench.Context[Options]) -> dict[str, str]:
    from models.micropllm.tuned.paths import obstacles

    dtype = dtype_of(precision(ctx))
    return obstacles(config(ctx.options), ctx.device, dtype, kernels=ctx.options.kernels, fp8=_in_fp8(ctx))


def config(options: Options) -> Config:
    from models.micropllm.model import Config

    sizes = {field.name: getattr(options, field.name) for field in fields(Config)}
    with stepbench.reading_input():
        return Config(**sizes)


def product_precision(ctx: stepbench.Context[Options]) -> str:
    """Which of the card's rates the matrix products run at."""
    if precision(ctx) == "fp32" and ctx.options.allow_tf32:
        return "tf32"
    return precision(ctx)


def trainer(ctx: stepbench.Context[Options], avoid: dict[str, str] | None = None) -> Trainer:
    """All variants draw the same weights from the same seed."""
    import torch

    from models.micropllm.training import Stock

    sizes = config(ctx.options)
    dtype = dtype_of(precision(ctx))
    graphs = not ctx.profiling  # a graph hides its stages
    torch.manual_seed(ctx.seed)
    if ctx.variant == "reference":
        return switches.trainer(ctx, sizes, dtype)
    if ctx.variant == "stock":
        return Stock(sizes, ctx.device, dtype, ctx.mark, graphs=graphs)
    from models.micropllm.tuned.paths import tuned_trainer

    kernels = ctx.options.kernels
    return tuned_trainer(
        sizes, ctx.device, dtype, ctx.mark, kernels=kernels, graphs=graphs, avoid=avoid, fp8=_in_fp8(ctx)
    )


class Training:
    """The variant's trainer, or the next path's if its kernels turn out not to compile."""

    def __init__(self, ctx: stepbench.Context[Options]) -> None:
        self._ctx = ctx
        self.trainer = trainer(ctx)
        # A rank cannot start afresh, as the others are in mid-step.
        self._may_fall_back = ctx.variant == "tuned" and ctx.options.kernels == "auto" and not ctx.shares

    def step(self, batch: Batch) -> Tensor:
        if not self._may_fall_back:
            return self.trainer.step(batch)
        self._may_fall_back = False  # every kernel is built in the first step
        return self._first_step(batch)

    def _first_step(self, batch: Batch) -> Tensor:
        from models.micropllm.tuned import Tuned
        from models.runtime.compilers import is_compile_error

        failed: dict[str, str] = {}
        while True:
            try:
                return self.trainer.step(batch)
            except Exception as error:
                if not (isinstance(self.trainer, Tuned) and is_compile_error(error)):
                    raise
                path = self.trainer.model.path
                last_line = str(error).strip().rpartition("\n")[2]
                name = "Hopper" if path == "hopper" else path
                failed[path] = f"the {name} kernels did not compile ({type(error).__name__}: {last_line})"
            self.trainer = trainer(self._ctx, avoid=failed)

    def remarks(self) -> dict[str, str]:
        skipped, steps = self.trainer.skipped_steps(), self.trainer.scaled_steps
        if 2 * skipped > steps:
            raise stepbench.StepError(
                f"fp16 overflowed in {skipped} of {steps} steps, so the time is not that of training: "
                "raise --warmup, or choose another -u precision"
            )
        remarks = self.trainer.remarks()
        if _in_fp8(self._ctx):
            remarks["in FP8"] = "the head's three products; MFU is of bf16's rate"
        elif self._ctx.options.precision == "fp8":
            remarks["in FP8"] = "nothing; this variant is in bf16"
        return remarks
