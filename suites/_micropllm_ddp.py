"""MicroPLLM's step in the parts that `stepbench ddp` needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import stepbench
from suites import _micropllm

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.micropllm.training import Trainer


def data(ctx: stepbench.Context[_micropllm.Options]) -> tuple[Iterator[Tensor], str]:
    """This rank's part of the batches that one process would read for all ranks."""
    if not ctx.shares:
        return _micropllm.data(ctx)
    return _micropllm.data(ctx, sum(ctx.shares[: ctx.rank]), sum(ctx.shares))


def parallel(trainer: Trainer, batches: Iterator[Tensor]) -> stepbench.Parallel:
    from models.micropllm.tuned import Tuned
    from models.micropllm.tuned.parallel import MicroBatch

    micro_batches = (tokens for batch in batches for tokens in trainer.transfer(batch))

    def accumulate(module: nn.Module, weight: float) -> Tensor:
        trainer.module = module
        return trainer.accumulate(next(micro_batches), weight)

    def accumulate_tuned(module: nn.Module, weight: float) -> Tensor:
        loss = module(next(micro_batches), weight)
        loss.backward()
        return loss

    if isinstance(trainer, Tuned):
        return stepbench.Parallel(MicroBatch(trainer), accumulate_tuned, trainer.update)
    return stepbench.Parallel(cast("nn.Module", trainer.module), accumulate, trainer.update)
