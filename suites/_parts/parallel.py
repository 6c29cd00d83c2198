"""A language model's step in the parts that `stepbench ddp` needs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import stepbench

if TYPE_CHECKING:
    from torch import Tensor, nn

    from models.runtime.training import Batch, Trainer


def parallel(trainer: Trainer, batches: Iterator[Batch]) -> stepbench.Parallel:
    from models.runtime.captured import CapturedTrainer

    tokens = (micro_batch for batch in batches for micro_batch in trainer.transfer(batch))

    def accumulate(module: nn.Module, weight: float) -> Tensor:
        trainer.module = module
        return trainer.accumulate(next(tokens), weight)

    join = trainer.join if isinstance(trainer, CapturedTrainer) else None
    return stepbench.Parallel(cast("nn.Module", trainer.module), accumulate, trainer.update, join=join)
