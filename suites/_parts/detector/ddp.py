"""The detector's step in the parts that `stepbench ddp` needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import stepbench

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.detector.data.batch import Batch
    from models.detector.training import Trainer


def parallel(ctx: stepbench.Context[Any], trainer: Trainer, batches: Iterator[Batch]) -> stepbench.Parallel:
    from models.detector.divergence import Diverged

    # The ranks get equal weights, whatever their shares: see `Trainer.join`.
    def accumulate(module: nn.Module, weight: float) -> Tensor:
        trainer.module = module
        return trainer.backward(next(batches), 1 / len(ctx.shares))

    def update() -> None:
        try:
            trainer.update()
        except Diverged as error:
            raise stepbench.StepError(str(error)) from error

    return stepbench.Parallel(
        trainer.module, accumulate, update, join=lambda exchange, share: trainer.join(exchange)
    )
