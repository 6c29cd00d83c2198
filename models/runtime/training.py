"""The training loop of the language models: accumulate micro-batches, clip, update."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from models.runtime.graphs import afterwards
from models.runtime.optimizers import load_in_place

MAX_GRAD_NORM = 1.0

Batch = Tensor | Sequence[Tensor]
"""Token ids [micro-batches, sequences, time + 1], or micro-batches of different numbers of sequences."""
AnyBatch = TypeVar("AnyBatch", bound=Batch)

Mark = Callable[[str], None]
"""Told the name of each stage of a step as it starts."""


def no_mark(stage: str) -> None:
    pass


def tensors_of(batch: Batch) -> Sequence[Tensor]:
    return [batch] if isinstance(batch, Tensor) else batch


def weights_of(batch: Batch) -> list[float]:
    """Each micro-batch's part of the sequences."""
    sizes = [len(tokens) for tokens in batch]
    return [size / sum(sizes) for size in sizes]


class Trainer:
    """A step is `accumulate` for each micro-batch, then `update`.

    `model` holds the weights. `module` is what `accumulate` calls: the model, unless a wrapper such as
    DistributedDataParallel has been put in its place. A subclass sets `optimizer` or replaces `update`.
    """

    optimizer: torch.optim.Optimizer
    keeps_gradients = False
    """Whether gradients are zeroed in place after a step, and not freed."""

    def __init__(self, model: nn.Module, dtype: torch.dtype, mark: Mark) -> None:
        self.model = model
        self.module: Callable[..., Tensor] = model
        self.device = next(model.parameters()).device
        self.dtype = dtype
        self.mark = mark
        # While it is off, a scaler hands the loss and the optimiser's step through untouched.
        self.scaler = torch.amp.GradScaler(self.device.type, enabled=dtype == torch.float16)
        self.scaled_steps = 0
        self._overflows: Tensor | int = 0

    def step(self, batch: Batch) -> Tensor:
        """Train on tokens that are on the host. Returns the mean loss, with no sync."""
        return self.train_on(self.transfer(batch))

    def transfer(self, batch: AnyBatch) -> AnyBatch:
        self.mark("transfer")
        moved = [self._to_device(tokens) for tokens in tensors_of(batch)]
        return cast(AnyBatch, moved[0] if isinstance(batch, Tensor) else moved)

    def _to_device(self, tokens: Tensor) -> Tensor:
        if self.device.type == "cuda":
            return tokens.pin_memory().to(self.device, non_blocking=True)
        return tokens.to(self.device)

    def train_on(self, batch: Batch) -> Tensor:
        losses = list(map(self.accumulate, batch, weights_of(batch)))
        self.update()
        return torch.stack(losses).sum()

    def accumulate(self, tokens: Tensor, weight: float) -> Tensor:
        """Add the gradient of `weight` times the mean loss of [sequences, time + 1]; return that product."""
        self.mark("forward")
        with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
            loss = self.loss(tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()) * weight
        self.mark("backward")
        self.scaler.scale(loss).backward()
        return loss.detach()

    def loss(self, inputs: Tensor, targets: Tensor) -> Tensor:
        return self.module(inputs, targets)

    def update(self) -> None:
        """Clip the gradients, apply the optimiser and clear them."""
        self.mark("optimiser")
        self.scaler.unscale_(self.optimizer)
        norm = nn.utils.clip_grad_norm_(self.model.parameters(), MAX_GRAD_NORM)
        if self.scaler.is_enabled():
            afterwards(functools.partial(self._count_scaled_step, ~norm.isfinite()))
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)

    def _count_scaled_step(self, overflowed: Tensor) -> None:
        self.scaled_steps += 1
        self._overflows = self._overflows + overflowed

    def skipped_steps(self) -> int:
        """How many of this trainer's `scaled_steps` overflowed fp16, so that their update was left out."""
        return int(self._overflows)

    def state_dict(self) -> dict[str, Any]:
        """A copy of all that later steps depend on. Any trainer of the same model and groups can load it."""
        state = {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.scaler.state_dict(),
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.load_optimizer(state["optimizer"])
        self.optimizer.zero_grad(set_to_none=not self.keeps_gradients)
        self.model.load_state_dict(state["model"])
        if state["scaler"]:  # one that is off saves nothing
            self.scaler.load_state_dict(state["scaler"])

    def load_optimizer(self, saved: dict[str, Any]) -> None:
        load_in_place(self.optimizer, saved)

    def remarks(self) -> dict[str, str]:
        """What a reader of this step's time should know."""
        if not self.scaled_steps:
            return {}
        return {"steps skipped by the scaler": f"{self.skipped_steps()} of {self.scaled_steps}"}
